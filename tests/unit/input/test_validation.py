import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.api import formats
from agent.api.directory import Directory
from agent.api.errors import BadInput
from agent.api.specrules import lacks_checksum
from agent.api.upgrade import Binary, Upgrade, UpgradeSpec, Workers
from agent.api.validation import checked
from agent.k0s import version
from agent.k0s.version import Version
from tests import samples
from tests.samples import MIRROR, SHA, VERSION

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def test_each_value_gets_its_one_spelling():
    loose = UpgradeSpec(
        version=VERSION[1:],
        binaries=(Binary("AArch64", "HTTPS://mirror.example/K0s", f"SHA256:{SHA.upper()}"),),
        workers=Workers("2", "0"),
        directories=(Directory("//opt/./a/", "0o750", must_contain=("./tls//ca.crt",)),),
    )
    assert checked(loose) == UpgradeSpec(
        version=VERSION,
        binaries=(Binary("arm64", "https://mirror.example/K0s", SHA),),
        workers=Workers(2, "0s"),
        directories=(Directory("/opt/a", "0750", must_contain=("tls/ca.crt",)),),
    )


def test_every_fault_is_named_at_once():
    with pytest.raises(BadInput, match=r"spec\.version.*maxUnavailable.*spec\.probation"):
        checked(UpgradeSpec(version="1.34", workers=Workers(0), probation="90"))


def test_a_bad_url_is_not_quoted():
    with pytest.raises(BadInput) as caught:
        checked(UpgradeSpec(VERSION, (Binary("amd64", "ftp://me:hunter2@mirror.example/k0s"),)))
    assert "hunter2" not in str(caught.value)


def test_an_upgrade_that_breaks_a_constraint_still_decodes():
    stored = samples.upgrade(version="latest", directories=[{"path": "x" * 2000}] * 100)
    assert msgspec.convert(stored, Upgrade).spec.version == "latest"


@quick
@given(st.from_regex(r"[vV]?1\.[0-9]{1,10}(\.3)?(-(rc|beta|dev)\.1)?([-+]k0s(\.0)?)?\n?", fullmatch=True))
def test_the_version_pattern_agrees_with_releases(text):
    assert formats.VERSION.fits(text) == (Version.of(text) is not None)


def test_what_is_official_agrees_with_releases():
    assert tuple(formats.ARCHITECTURES) == version.ARCHITECTURES
    for arch in version.ARCHITECTURES:
        escaped = version.official_source(VERSION, arch).url
        for url in (escaped, escaped.lower(), samples.OFFICIAL, f"{escaped}.exe", MIRROR):
            assert lacks_checksum(Binary(arch, url), VERSION) != version.is_official(url, VERSION, arch)


@quick
@given(st.lists(st.sampled_from(["", ".", "..", "...", "a", ".a"]), min_size=1, max_size=5).map("/".join))
def test_an_accepted_path_stays_inside_and_is_stable(text):
    try:
        spec = checked(UpgradeSpec(directories=(Directory(f"/{text}", must_contain=(f"./{text}",)),)))
    except BadInput:
        assert ".." in text.split("/") or "a" not in text
    else:
        assert not {"", ".", ".."} & set(spec.directories[0].path[1:].split("/"))
        assert checked(spec) == spec


def test_a_vendors_build_may_be_the_target_or_a_stop():
    def with_stop(suffix):
        stop = Binary("amd64", MIRROR, SHA, f"{VERSION}{suffix}")
        return checked(UpgradeSpec(f"{VERSION}-ec.10", (stop, Binary("amd64", MIRROR, SHA))))

    assert with_stop("-ec.9").version == f"{VERSION}-ec.10"
    with pytest.raises(BadInput, match=r"is above spec\.version"):
        with_stop("-ec.11")
