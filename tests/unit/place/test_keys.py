"""Each kind of trusted key, and bundles that have no signature."""

import base64

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from msgspec.structs import replace

from agent.api.errors import BadInput
from agent.api.host import Source
from agent.host.downloads.bundles import fetch_bundle
from agent.host.downloads.names import bundle_file, partial_file
from agent.host.downloads.signature import signs_file
from agent.runtime.config import Config
from tests.lab import oci
from tests.staging import KEYS, sha256
from tests.unit.host.kit import INSTALL

BUNDLE = oci.archive({"lab/pause:1": oci.image("lab/pause:1", [])})


def trusting(key, folder):
    (folder / "key.pub").write_bytes(
        key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    )
    return (str(folder / "key.pub"),)


@pytest.mark.parametrize(
    ("kind", "how", "downloads_first"),
    [
        ("rsa", (padding.PKCS1v15(), hashes.SHA256()), False),
        ("p384", (ec.ECDSA(hashes.SHA256()),), True),
        ("p384", (ec.ECDSA(hashes.SHA384()),), True),
        ("p521", (ec.ECDSA(hashes.SHA512()),), True),
        ("ed25519", (), True),
    ],
)
def test_a_binary_runs_only_with_a_signature_of_it_by_that_key(
    machine, mirror, k0s, tmp_path, kind, how, downloads_first
):
    ours, theirs = KEYS[kind](), KEYS[kind]()
    keys = trusting(ours, tmp_path)

    for signature in (theirs.sign(k0s.data, *how), ours.sign(b"another file", *how), b"", b"\0" * 64):
        mirror.files["/k0s.sig"] = base64.b64encode(signature)
        assert "by a trusted key" in machine.refused(trusted_keys=keys)
    assert (("/k0s", None) in mirror.requests) == downloads_first

    mirror.files["/k0s.sig"] = base64.b64encode(ours.sign(k0s.data, *how))
    staged = machine.stage(trusted_keys=keys)

    # What was saved needs no mirror, and counts only while its key is trusted.
    mirror.files.clear()
    assert machine.stage(trusted_keys=keys) == staged
    k0s.ran.unlink()
    with pytest.raises(BadInput, match="requires a signature"):
        machine.stage(trusted_keys=trusting(theirs, tmp_path))
    assert not k0s.ran.exists()


def test_ed25519ph_passes_the_vector_of_rfc_8032(tmp_path):
    public = bytes.fromhex("ec172b93ad5e563bf4932c70e1245034c35467ef2efd4d64ebf819683467e2bf")
    signature = bytes.fromhex(
        "98a70222f0b8121aa9d30f813d683f809e462b469c7ff87639499bb94e6dae41"
        "31f85042463c2a355a2003d062adf5aaa10b8c61e636062aaad11c2a26083406"
    )
    key, file = ed25519.Ed25519PublicKey.from_public_bytes(public), tmp_path / "file"
    order = 2**252 + 27742317777372353535851937790883648493
    unreduced = signature[:32] + (int.from_bytes(signature[32:], "little") + order).to_bytes(32, "little")

    file.write_bytes(b"abc")
    assert signs_file(key, signature, file)
    assert not any(signs_file(key, each, file) for each in (unreduced, signature[:63], b"\xff" * 64))
    for other in (b"abd", b""):
        file.write_bytes(other)
        assert not signs_file(key, signature, file)


@pytest.fixture
def site(mirror, tmp_path):
    """A host with a trusted key, which takes unsigned bundles from under /k0s/."""
    keys = trusting(KEYS["ed25519"](), tmp_path)
    return Config(trusted_keys=keys, unsigned_bundle_urls=(f"{mirror.url}/k0s/",))


def fetch(url, data, config, folder):
    install = replace(INSTALL, data_dir=str(folder))
    return fetch_bundle(Source(url, sha256(data)), install, config, lambda *_: None, "")


def test_a_bundle_needs_no_signature_only_under_a_listed_prefix(site, mirror, tmp_path):
    data = BUNDLE
    mirror.files |= {"/k0s/bundle": data, "/k0s-other/bundle": data, "/signed": data, "/signed.sig": b"AAAA"}

    for path in ("/k0s-other/bundle", "/k0s/../k0s-other/bundle"):
        with pytest.raises(BadInput, match=r"requires a signature.*unsignedBundleUrls"):
            fetch(mirror.url + path, data, site, tmp_path)
    with pytest.raises(BadInput, match="by a trusted key"):
        fetch(f"{mirror.url}/signed", data, site, tmp_path)
    with pytest.raises(BadInput, match="the expected checksum is"):
        fetch(f"{mirror.url}/k0s/bundle", b"another", site, tmp_path)

    assert list(fetch(f"{mirror.url}/k0s/bundle", data, site, tmp_path).images) == ["docker.io/lab/pause:1"]


def test_what_another_url_left_behind_does_not_pass_for_an_unsigned_bundle(site, mirror, tmp_path):
    data, mirror.files["/k0s/bundle"] = BUNDLE, b"what the trusted mirror has"
    left = partial_file(bundle_file(replace(INSTALL, data_dir=str(tmp_path)), sha256(data)))
    left.parent.mkdir(mode=0o700)
    left.write_bytes(data)

    with pytest.raises(BadInput, match="the expected checksum is"):
        fetch(f"{mirror.url}/k0s/bundle", data, site, tmp_path)


def test_a_binary_needs_its_signature_under_that_prefix_too(machine, site, mirror):
    config = {"trusted_keys": site.trusted_keys, "unsigned_bundle_urls": (mirror.url,)}

    assert "requires a signature" in machine.refused(**config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_and_a_signature_that_were_saved_on_windows_are_read(machine, mirror, k0s, tmp_path, encoding):
    key = KEYS["ed25519"]()
    keys, file = trusting(key, tmp_path), tmp_path / "key.pub"
    file.write_text(file.read_text(), encoding, newline="\r\n")
    mirror.files["/k0s.sig"] = f"{base64.b64encode(key.sign(k0s.data)).decode()}\r\n".encode(encoding)

    assert machine.stage(trusted_keys=keys)
