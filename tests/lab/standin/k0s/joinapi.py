"""Both ends of a controller's join. The server is `k0s api`, a second process of the same executable."""

import base64
import json
import socketserver
import ssl
import threading
from http.server import BaseHTTPRequestHandler

from . import config, etcd, kube, tokens
from .common import Failure, wait_for, write
from .flags import Flags
from .layout import Layout

_CLUSTER_FILES = {"key": "ca.key", "saKey": "sa.key", "saPub": "sa.pub", "cert": "ca.crt"}
_ETCD_FILES = {"key": "etcd/ca.key", "cert": "etcd/ca.crt"}


def _pack(layout: Layout, files: dict[str, str]) -> dict[str, str]:
    return {field: kube.b64((layout.pki / name).read_bytes()) for field, name in files.items()}


def _unpack(layout: Layout, files: dict[str, str], packed: dict[str, str]) -> None:
    for field, name in files.items():
        write(layout.pki / name, base64.b64decode(packed[field]), 0o640 if name.endswith(".key") else 0o644)


def join(layout: Layout, spec: dict, token: str) -> list[str]:
    """Fetch the cluster's CAs and become an etcd member. Returns etcd's initial cluster."""
    peer = kube.from_kubeconfig(token)
    authority = wait_for("failed to join controller", lambda: peer.call("GET", "/v1beta1/ca"))
    _unpack(layout, _CLUSTER_FILES, authority)
    request = {"node": config.etcd_name(spec), "peerAddress": etcd.peer_url(spec)}
    answer = wait_for(
        "failed to join etcd", lambda: peer.call("POST", "/v1beta1/etcd/members", request), interval=0.2
    )
    _unpack(layout, _ETCD_FILES, answer["ca"])
    return answer["initialCluster"]


def serve(flags: Flags) -> None:
    layout, spec = config.running(flags)
    api, store = kube.from_kubeconfig(layout.admin_conf), etcd.client(layout)
    one_at_a_time = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def answer(self) -> tuple[int, dict]:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            if not tokens.admits_controller(api, token):
                return 401, {"message": "Unauthorized"}
            if self.path == "/v1beta1/ca":
                return 200, _pack(layout, _CLUSTER_FILES)
            if self.path == "/v1beta1/etcd/members":
                request = json.loads(body)
                with one_at_a_time:
                    cluster = etcd.add_member(store, request["node"], request["peerAddress"])
                return 200, {"ca": _pack(layout, _ETCD_FILES), "initialCluster": cluster}
            return 404, {"message": "Not Found"}

        def do_GET(self) -> None:
            try:
                code, body = self.answer()
            except Failure as error:
                code, body = 500, {"message": str(error)}
            content = json.dumps(body).encode()
            self.send_response(code)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(layout.pki / "k0s-api.crt", layout.pki / "k0s-api.key")
    server = Server(("", spec["api"]["k0sApiPort"]), Handler)
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.serve_forever(poll_interval=3600)
