"""Takes secrets out of text that others wrote: log lines, flags and the output of commands."""

import re

MASK = "***"

_SECRETS = (
    # A join token. Base64 of gzip always begins like this.
    (re.compile(r"H4sI[A-Za-z0-9+/=]{8,}"), MASK),
    # The secret half of a bootstrap token.
    (re.compile(r"\b([a-z0-9]{6}\.)[a-z0-9]{16}\b"), rf"\1{MASK}"),
    # A JSON Web Token.
    (re.compile(r"\beyJ[\w-]{8,}\.[\w.-]+"), MASK),
    # Credentials in a URL.
    (re.compile(r"(?<=://)[^\s/]+@"), f"{MASK}@"),
    # What signs a URL, at S3, Azure, Google and CloudFront.
    (re.compile(r"(?i)([?&](?:[\w-]{0,20}(?:signature|credential)|sig|jwt)=)[^\s\"'&\\]+"), rf"\1{MASK}"),
    (re.compile(r"(?i)(\bbearer |(?:token|password|secret)=\\?[\"']?)[^\s\"',&\\]+"), rf"\1{MASK}"),
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST_LINE = 500
# Of a line, before it is cut to that. The search for secrets takes quadratic time at worst.
_LONGEST_SEARCHED = 16 << 10


def redact(text: str) -> str:
    for pattern, replacement in _SECRETS:
        text = pattern.sub(replacement, text)
    return text


def last_lines(text: str, count: int) -> tuple[str, ...]:
    """The last lines that are not blank, fit to be put into a status."""
    lines = [line.rstrip() for line in _COLOUR.sub("", text).splitlines() if line.strip()]
    last = lines[max(0, len(lines) - count) :]
    return tuple(redact(line[:_LONGEST_SEARCHED])[:_LONGEST_LINE] for line in last)
