"""A check on the encoding of HTTP responses, which applies to any server."""

import httpx


def check_content_encoding(response: httpx.Response) -> None:
    """Raise if the response is compressed more than once, or in an unknown way.

    Call this before reading the body. One layer of gzip can expand a chunk a thousandfold, and two layers a
    millionfold.
    """
    encodings = response.headers.get("Content-Encoding", "").lower()
    if encodings not in ("", "identity", "gzip", "deflate"):
        response.close()
        raise httpx.DecodingError(
            f"its answer is encoded as {encodings[:40]!r}, and one gzip is the most taken"
        )
