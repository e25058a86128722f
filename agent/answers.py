"""What every HTTP answer must meet, whoever gives it."""

import httpx


def refuse_repacked(response: httpx.Response) -> None:
    """Call it before the body is read. One gzip grows a chunk a thousandfold, and two a millionfold."""
    encodings = response.headers.get("Content-Encoding", "").lower()
    if encodings not in ("", "identity", "gzip", "deflate"):
        response.close()
        raise httpx.DecodingError(
            f"its answer is encoded as {encodings[:40]!r}, and one gzip is the most taken"
        )
