"""server.py DIR ADDRESS PORT [registry]: serve the files of one directory over HTTP, with Range.

As a registry, it answers the requests of a pull from a directory that registry.py fills.
"""

import contextlib
import json
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    directory: Path

    def file(self) -> Path | None:
        return self.directory / unquote(urlsplit(self.path).path).lstrip("/")

    def do_GET(self) -> None:
        path = self.file()
        if not path or ".." in path.parts or not path.is_file():
            self.send_error(404)
            return
        size = path.stat().st_size
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start = int(wanted[1]) if wanted else 0
        end = min(int(wanted[2]) + 1, size) if wanted and wanted[2] else size
        if not wanted:
            self.send_response(200)
        elif start < end:
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        else:
            self.send_response(416)
            self.send_header("Content-Range", f"bytes */{size}")
            end = start
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("Content-Length", str(end - start))
        self.end_headers()
        if self.command == "GET" and start < end:
            with path.open("rb") as file, contextlib.suppress(ConnectionError):
                self.connection.sendfile(file, start, end - start)

    do_HEAD = do_GET


class Registry(Handler):
    def file(self) -> Path | None:
        url = urlsplit(self.path)
        if not (asked := re.fullmatch(r"/v2/(.+)/(?:manifests|blobs)/([\w.:-]+)", url.path)):
            return None
        if asked[2].startswith("sha256:"):
            return self.directory / "blobs" / asked[2]
        # containerd tells a mirror which registry the image is from.
        origin = parse_qs(url.query).get("ns", [self.headers["Host"]])[0]
        name = quote(f"{origin}/{asked[1]}:{asked[2]}", safe="")
        return None if (self.directory / "withheld" / name).exists() else self.directory / "tags" / name

    def send_response(self, code: int, message: str | None = None) -> None:
        super().send_response(code, message)
        if code == 200 and "/manifests/" in self.path and (path := self.file()):
            self.send_header("Content-Type", _media_type(json.loads(path.read_bytes())))
            self.send_header("Docker-Content-Digest", path.resolve().name)


def _media_type(manifest: dict[str, object]) -> str:
    """The type that a manifest or an index states. Only those in the OCI formats may leave it out."""
    kind = "index" if "manifests" in manifest else "manifest"
    return str(manifest.get("mediaType", f"application/vnd.oci.image.{kind}.v1+json"))


if __name__ == "__main__":
    Handler.directory = Path(sys.argv[1])
    handler = Registry if sys.argv[4:] == ["registry"] else Handler
    ThreadingHTTPServer((sys.argv[2], int(sys.argv[3])), handler).serve_forever()
