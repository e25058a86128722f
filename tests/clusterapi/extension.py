"""`k0s-agent cluster-api` as a process, and a client of it."""

import contextlib
import http.client
import json
import shutil
import ssl
import sys

from tests.clusterapi import requests
from tests.mirror import private_ca


def issue_certificate(folder):
    """A new authority in ca.pem, and a pair from it for 127.0.0.1."""
    private_ca(folder)
    for name in ("tls.crt", "tls.key"):
        shutil.copy(folder / "server.pem", folder / name)


def command(port, folder, kubeconfig):
    program = (sys.executable, "-c", "import sys; from agent.cli.service import main; sys.exit(main())")
    flags = (f"--listen=127.0.0.1:{port}", f"--cert-dir={folder}", f"--kubeconfig={kubeconfig}")
    return [*program, "cluster-api", *flags]


class Caller:
    """`connect` gives a socket. Each call trusts the ca.pem that is in the folder then."""

    def __init__(self, connect, folder):
        self._connect, self._folder = connect, folder

    def connect(self):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.load_verify_locations(self._folder / "ca.pem")
        return tls.wrap_socket(self._connect(), server_hostname="127.0.0.1")

    def send(self, path, body=b"{}", method="POST", headers=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1")) as connection:
            connection.sock = self.connect()
            connection.request(method, path, body, {"Content-Type": "application/json", **(headers or {})})
            response = connection.getresponse()
            return response.status, response.read()

    def call(self, request):
        hook = request["kind"].removesuffix("Request")
        status, body = self.send(requests.path(hook), json.dumps(request).encode())
        assert status == 200, body
        answer = json.loads(body)
        assert answer["kind"] == f"{hook}Response"
        return answer
