"""The order of k0s versions, the skew policy, and what is known of releases."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.api.errors import BadInput
from agent.k0s.skew import controllers_fit, kubelet_fits, kubelet_works, refused_move
from agent.k0s.system import worker_config_name, writes_config_without_leading
from agent.k0s.version import Minor, Version, is_official, official_source

IN_ORDER = """
    v1.9.11+k0s.0 v1.33.4+k0s.0 v1.33.4+k0s.2 v1.33.4+k0s.10 v1.33.10+k0s.0 v1.34.0-alpha.2+k0s.0
    v1.34.0-beta.1+k0s.0 v1.34.0-rc.2+k0s.1 v1.34.0-rc.10+k0s.0 v1.34.0+k0s.0 v2.0.0+k0s.0
""".split()  # noqa: SIM905

NUMBER = st.integers(0, 2) | st.integers(0, 999_999_999)
# "~" stands for a release, since it sorts after the names of the stages.
STAGE = st.just(("~", 0)) | st.tuples(st.sampled_from(["alpha", "beta", "rc"]), NUMBER)
PARTS = st.tuples(st.integers(1, 2), NUMBER, NUMBER, STAGE, NUMBER)


def written(major, minor, patch, stage, build):
    return f"v{major}.{minor}.{patch}{'' if stage[0] == '~' else f'-{stage[0]}.{stage[1]}'}+k0s.{build}"


def release(text):
    return Version.parse(text if "+" in text else f"{text}+k0s.0")


@pytest.mark.parametrize(("earlier", "later"), list(pairwise(IN_ORDER)))
def test_the_order(earlier, later):
    assert Version.parse(earlier) < Version.parse(later)


@settings(derandomize=True, database=None, deadline=None)
@given(PARTS, PARTS)
def test_versions_keep_their_text_and_sort_as_their_parts_do(one, other):
    first, second = Version.parse(written(*one)), Version.parse(written(*other))
    assert str(first) == written(*one)
    assert (first < second, first == second) == (one < other, one == other)


def test_the_v_is_optional():
    assert str(Version.parse("1.34.3+k0s.0")) == "v1.34.3+k0s.0"


@pytest.mark.parametrize(
    "text",
    ["", "v1.34.3", "v1.34+k0s.0", "v1.34.3+k0s", "v1.34.3-k0s.0", "v1.34.3+k0s.0\n", "v1.34.\u0663+k0s.0"],
)
def test_what_is_not_a_version(text):
    assert Version.of(text) is None
    with pytest.raises(BadInput, match="is not a k0s version"):
        Version.parse(text)


@pytest.mark.parametrize(
    ("text", "minor"),
    [("v1.33.4+k0s", Minor(1, 33)), ("3.5.27", Minor(3, 5)), ("1.30", Minor(1, 30)), ("not_decided", None)],
)
def test_the_minor_of_any_dotted_version(text, minor):
    assert Minor.of(text) == minor


@pytest.mark.parametrize(
    ("running", "target", "controller", "refusal"),
    [
        ("1.33.4", "1.33.4", True, ""),
        ("1.33.4", "1.33.4+k0s.1", True, ""),
        ("1.33.4", "1.34.0", True, ""),
        ("1.31.4", "1.34.0", False, ""),
        ("1.33.4+k0s.1", "1.33.4", False, "is a downgrade"),
        ("1.34.0", "1.34.0-rc.1", True, "is a downgrade"),
        ("1.34.0", "2.0.0", False, "changes the major version"),
        ("1.32.4", "1.34.0", True, "skips a minor version"),
    ],
)
def test_which_moves_are_refused(running, target, controller, refusal):
    said = refused_move(release(running), release(target), controller)
    assert refusal in said if refusal else said is None


def test_a_refused_leap_prints_the_path():
    assert "Go 1.32 -> 1.33 -> 1.34: list a binary of each" in refused_move(
        release("1.32.4"), release("1.34.0"), True
    )


def test_who_may_run_beside_an_api_server():
    server, minors = Minor(1, 33), [Minor(major, minor) for major in (1, 2) for minor in range(28, 37)]
    assert [str(each) for each in minors if kubelet_fits(each, server)] == ["1.32", "1.33"]
    assert [str(each) for each in minors if kubelet_works(each, server)] == ["1.30", "1.31", "1.32", "1.33"]
    assert [str(each) for each in minors if controllers_fit(each, server)] == ["1.32", "1.33", "1.34"]


@pytest.mark.parametrize(
    ("unfixed", "fixed"),
    [
        ("1.26.99", "1.31.0"),
        ("1.27.13", "1.27.14"),
        ("1.28.9", "1.28.10"),
        ("1.29.4+k0s.1", "1.29.5"),
        ("1.30.0", "1.30.1"),
    ],
)
def test_which_releases_write_their_worker_config_without_leading(unfixed, fixed):
    assert (
        writes_config_without_leading(release(unfixed)),
        writes_config_without_leading(release(fixed)),
    ) == (False, True)


def test_the_name_of_a_worker_config():
    assert worker_config_name("edge", Minor(1, 30)) == "worker-config-edge-1.30"


def test_the_official_release():
    folder = "https://github.com/k0sproject/k0s/releases/download/v1.34.3%2Bk0s.0"
    source = official_source("v1.34.3+k0s.0", "arm64")
    assert (source.url, source.checksums_url) == (
        f"{folder}/k0s-v1.34.3%2Bk0s.0-arm64",
        f"{folder}/sha256sums.txt",
    )
    assert all(
        is_official(source.url.replace("%2B", plus), "v1.34.3+k0s.0", "arm64") for plus in ("+", "%2b")
    )
    assert not is_official(source.url, "v1.34.3+k0s.0", "arm")
    assert not is_official(source.url.replace("https", "http"), "v1.34.3+k0s.0", "arm64")


def test_a_vendors_suffix_is_kept_and_sorts_between_its_build_and_the_next():
    texts = [f"v1.29.9+k0s.{each}" for each in ("0", "0-ec.0", "0-ec.9", "0-ec.10", "1", "1.fips", "2")]

    assert [str(each) for each in sorted(map(Version.parse, reversed(texts)))] == texts
    assert [Version.of(f"v1.29.9+k0s.0{each}") for each in ("-", "-a/b", "-a..b", "ec")] == [None] * 4
