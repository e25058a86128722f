"""The airgap bundle that comes with a k0s release. A default cluster takes all its images from that bundle."""

import json
import shutil
import tarfile
from pathlib import Path

from . import conda, kubernetes, oci
from .base import ARCH, CACHE, LabError
from .cache import cached, digest

# containerd reads the first annotation if a bundle has both. k0s writes only the second.
_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


def file_name(version: str) -> str:
    names_its_os = conda.numbers(kubernetes.upstream(version)) >= (1, 36)
    return f"k0s-airgap-bundle-{version}-{f'linux-{ARCH}.tar' if names_its_os else ARCH}"


def find(directory: Path, version: str) -> Path:
    path = directory / file_name(version)
    if not path.is_file():
        raise LabError(f"{path} does not exist; download that release's airgap bundle, and keep its name")
    return path


def unpack(bundle: Path) -> tuple[dict[str, Path], list[Path]]:
    """Return the manifest of each image by its name, and all blobs. Each file is named by its digest."""

    def build(path: Path) -> None:
        try:
            with tarfile.open(bundle) as archive:
                for entry in archive:
                    if content := archive.extractfile(entry):
                        # A name with no slash cannot lead out of the folder.
                        name = entry.name.removeprefix("./").removeprefix("blobs/").replace("/", ":")
                        with (path / name).open("wb") as file:
                            shutil.copyfileobj(content, file)
        except tarfile.TarError as error:
            raise LabError(f"{bundle} is not a whole tar archive: {error}") from None
        if not (path / "index.json").exists():
            raise LabError(f"{bundle} is not an airgap bundle: it has no index.json")

    folder = cached(CACHE / "bundles" / digest(oci.identity(bundle)), build, f"unpacking {bundle} (once)")
    manifests = {
        entry["annotations"][key]: folder / entry["digest"]
        for entry in json.loads((folder / "index.json").read_text())["manifests"]
        for key in _NAME_ANNOTATIONS
        if key in entry.get("annotations", {})
    }
    return manifests, list(folder.glob("sha256:*"))
