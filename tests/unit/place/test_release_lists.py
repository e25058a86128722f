"""Lists of releases, as servers really give them."""

import json
from pathlib import Path

import pytest

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source
from agent.api.upgrade import Binary, Bundle, Release
from agent.host import children, taskrunner
from agent.host.downloads.releaselist import read_releases, releases_in
from agent.host.downloads.urls import check_list_trusted
from agent.host.state import tasks
from agent.runtime.config import Config
from tests.unit.host.kit import INSTALL

SUM = "a" * 64
INDEX = f"""\
channel: stable
eolDate: 2027-10-28
version: 1.36.3+k0s.2
downloadURLs:
  - {{arch: amd64, os: windows, k0s: "https://m.example/k0s.exe"}}
  - arch: amd64
    os: linux
    k0s: https://m.example/k0s
    k0sSha256: {SUM}
    airgapBundle: https://m.example/bundle
    airgapSha256: {SUM}
"""
RELEASE = Release(
    "v1.36.3+k0s.2",
    (Binary("amd64", "https://m.example/k0s", SUM),),
    (Bundle("amd64", "https://m.example/bundle", SUM),),
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_gives_its_release_for_linux(encoding):
    assert releases_in(INDEX.replace("\n", "\r\n").encode(encoding), "it") == (RELEASE,)


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("url: https://m.example/arm", "gives no k0s URL for v1.36.3+k0s.2 on arm64"),
        ("k0s: https://m.example/arm", "gives no k0sSha256 for v1.36.3+k0s.2 on arm64"),
        ("k0s: https://m.example/arm, k0sSha256: deadbeef", "arm64: k0sSha256 must be a SHA-256"),
        (
            f"k0s: https://m.example/arm, k0sSha256: {SUM}, airgapBundle: todo, airgapSha256: {SUM}",
            "airgapBundle must",
        ),
    ],
)
def test_a_faulty_entry_leaves_the_other_architectures_usable(entry, said):
    (release,) = releases_in(f"{INDEX}  - {{arch: aarch64, os: linux, {entry}}}".encode(), "it")

    assert (release.binaries, release.bundles) == (RELEASE.binaries, RELEASE.bundles)
    assert [(each.arch, said in each.problem) for each in release.unusable] == [("arm64", True)]


def test_logins_are_dropped_from_the_urls_that_will_be_copied_into_the_cluster():
    assert releases_in(INDEX.replace("//", "//me:hun%40ter2@").encode(), "it") == (RELEASE,)


@pytest.mark.parametrize("file", ["k0s", "bundle"])
@pytest.mark.parametrize("name", ["X-Amz-Signature", "sig", "private_token"])
def test_a_url_with_a_token_in_its_query_is_refused_without_quoting_the_token(file, name):
    with pytest.raises(BadInput, match=r"downloads\.credentials") as raised:
        releases_in(INDEX.replace(f"/{file}\n", f"/{file}?a=1&{name}=hunter2\n").encode(), "it")

    assert "hunter2" not in str(raised.value)


def test_a_query_that_only_selects_a_file_is_kept():
    (release,) = releases_in(INDEX.replace("/k0s\n", "/k0s?raw=true\n").encode(), "it")

    assert release.binaries[0].url == "https://m.example/k0s?raw=true"


LIST, BUNDLE = "http://m.example/stable/index.yaml", "http://m.example/bundles/a.tar"
KEYS = ("/etc/k0s-agent/release.pem",)
UNSIGNED = Config(trusted_keys=KEYS, unsigned_bundle_urls=("http://m.example/bundles/",))


@pytest.mark.parametrize(
    ("release_list", "config", "bundle"),
    [
        (None, Config(), None),
        ("https://m.example/index.yaml", Config(), None),
        ("file:///srv/index.yaml", Config(), BUNDLE),
        (LIST, Config(trusted_keys=KEYS), None),
        (LIST, Config(trusted_keys=KEYS), BUNDLE),
        (LIST, Config(allowed_urls=("http://m.example/stable/",)), None),
        (LIST, Config(allowed_urls=(LIST,)), BUNDLE),
        (LIST, UNSIGNED, None),
    ],
)
def test_a_list_may_choose_if_it_is_authenticated_or_the_host_vouches_for_it(release_list, config, bundle):
    assert check_list_trusted(release_list, config, bundle) is None


@pytest.mark.parametrize(
    ("release_list", "config", "bundle"),
    [
        (LIST, Config(), None),
        (LIST, Config(), BUNDLE),
        (LIST.replace("http", "HTTP"), Config(), None),
        (LIST, Config(allowed_urls=("https://m.example/", "http://m.example/bundles/")), None),
        (LIST, UNSIGNED, BUNDLE),
    ],
)
def test_a_plain_http_list_chooses_nothing_otherwise(release_list, config, bundle):
    with pytest.raises(BadInput, match=r"plain http.*allowedUrls"):
        check_list_trusted(release_list, config, bundle)


def test_the_official_list_gives_its_full_versions():
    names = ("head", "v1.36.3+k0s.2", "v1.34.10+k0s.0", "v0.13.1")
    listed = json.dumps([{"version": each, "title": each, "aliases": []} for each in names])

    assert releases_in(listed.encode(), "it") == (Release("v1.34.10+k0s.0"), Release("v1.36.3+k0s.2"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "neither an index.yaml nor"),
        ("[1, 2]", "neither an index.yaml nor"),
        ("<!DOCTYPE html><p>Log in", "an HTML page"),
        ("version: [", "line 1"),
        ("channel: stable", "version"),
        ("version: 1.36.3+k0s.2", "names no binary"),
        (INDEX.replace(f"    k0sSha256: {SUM}\n", ""), "gives no k0sSha256 for v1.36.3+k0s.2 on amd64"),
        (INDEX.replace(SUM, "abc"), "for amd64: k0sSha256 must be a SHA-256"),
        (INDEX + INDEX[INDEX.index("  - arch") :], "downloadURLs lists amd64 more than once"),
        (INDEX.replace("+k0s.2", ""), "version must be a full k0s version"),
    ],
)
def test_a_garbled_list_is_refused_with_its_cause(text, said):
    with pytest.raises(BadInput) as raised:
        releases_in(text.encode(), "it")

    assert said in str(raised.value)


def test_an_https_list_is_not_followed_to_plain_http(mirror, tls_mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    mirror.files["/index.yaml"] = INDEX.encode()
    tls_mirror.files["/index.yaml"] = f"{mirror.url}/index.yaml"

    with pytest.raises(BadInput, match="which is not https"):
        read_releases(f"{tls_mirror.url}/index.yaml", Config())
    assert mirror.requests == []


def test_a_child_reads_it_within_the_hosts_allowed_urls(mirror, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    mirror.files["/stable/index.yaml"] = INDEX.encode()

    def read(config):
        task = tasks.ReadReleases(f"{mirror.url}/stable/index.yaml", config)
        return children.result_of(task, tuple[Release, ...], 60)

    assert read(Config()) == (RELEASE,)
    with pytest.raises(AgentError, match="not among this host's allowed URLs"):
        read(Config(allowed_urls=("https://m.example/",)))


def test_nothing_is_downloaded_that_a_plain_http_list_has_chosen(mirror, tmp_path):
    source, listed_in = Source(f"{mirror.url}/k0s", SUM), f"{mirror.url}/index.yaml"
    binary = tasks.Stage(source, "v1.36.3+k0s.2", str(tmp_path / "k0s"), Config(), "k0s/1", listed_in)
    bundle = tasks.FetchBundle(source, INSTALL, Config(), "k0s/1", listed_in)

    for task in (binary, bundle):
        with pytest.raises(BadInput, match="is read over plain http"):
            taskrunner.perform(task)
    assert mirror.requests == []
