import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.api.errors import BadInput
from agent.api.masking import mask
from agent.host.downloads.transfer import listed_sha256
from agent.host.downloads.urls import check_allowed

NAME = "k0s-v1.34.3+k0s.0-amd64"
RIGHT, OTHER = "ab" * 32, "cd" * 32


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.sampled_from(
        ["{0}  {1}", "{0} *{1}", "{0}\t./{1}", "{0} *dist/{1}", "SHA256 ({1}) = {0}", "SHA2-256({1})= {0}"]
    ),
    st.sampled_from([RIGHT, RIGHT.upper()]),
    st.sampled_from(["", " ", "  # ours"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.permutations([None, "", f"# {OTHER}  {NAME}", f"{OTHER} *{NAME}.exe", f"{OTHER} *old-{NAME}"]),
)
def test_a_checksum_file_reads_the_same_in_every_form(form, checksum, tail, newline, encoding, lines):
    text = newline.join(form.format(checksum, NAME) + tail if line is None else line for line in lines)

    assert listed_sha256(text.encode(encoding), NAME, "sums") == RIGHT


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{RIGHT}  other", f"sums lists no checksum for {NAME}"),
        (f"{RIGHT}{RIGHT}  {NAME}", f"sums lists no checksum for {NAME}"),
        (f"{RIGHT}  {NAME}\n{OTHER}  {NAME}", f"sums lists different checksums for {NAME}"),
        ("\n<!DOCTYPE html><p>Sign in", "sums is an HTML page, not a checksum file"),
    ],
)
def test_a_checksum_file_that_does_not_say_is_refused(text, cause):
    with pytest.raises(BadInput) as caught:
        listed_sha256(text.encode(), NAME, "sums")
    assert caught.value.cause == cause


PREFIXES = ["https://mirror.example/k0s", "file:///srv/k0s/"]


@pytest.mark.parametrize(
    "url", ["https://mirror.example/k0s/a", "HTTPS://me:pw@Mirror.Example:443/k0s/a?b", "file:///srv/k0s/a"]
)
def test_a_url_under_a_prefix_is_allowed(url):
    check_allowed(url, PREFIXES)


@pytest.mark.parametrize(
    "url",
    [
        "https://mirror.example.test/k0s/a",
        "https://mirror.example@other.example/k0s/a",
        "https://mirror.example:8443/k0s/a",
        "http://mirror.example/k0s/a",
        "https://mirror.example/k0s-other/a",
        "https://mirror.example/k0s/../a",
        "https://mirror.example/k0s/%2e%2e/a",
        "https://mirror.example/k0s/..%2fa",
        "file:///srv/k0s/../a",
    ],
)
def test_prefixes_match_whole_hosts_and_segments(url):
    with pytest.raises(BadInput, match="is not among this host's allowed URLs"):
        check_allowed(url, PREFIXES)


@pytest.mark.parametrize(
    "url",
    ["ftp://a.example/b", "/srv/k0s", "file://srv/k0s", "https://me:hunter2/x@a.example/", "file:///a%00"],
)
def test_a_malformed_url_is_refused_without_its_password(url):
    with pytest.raises(BadInput, match="is not a URL that can be downloaded") as caught:
        check_allowed(url, [])
    assert "hunter2" not in str(caught.value)


def test_a_shown_url_has_no_credentials_or_query():
    assert mask("https://me:p@ss@a.example/k0s?token=1#x") == "https://***@a.example/k0s?***"
