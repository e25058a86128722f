"""An admission webhook that a test serves on the lab's bridge."""

import contextlib
from base64 import b64encode

from tests.server import Reply, Server, self_signed, server_tls


@contextlib.contextmanager
def webhook_server(lab, folder, judge):
    """Gives the webhook's `clientConfig`. `judge` takes an admission request, and returns the response's fields."""

    def answer(request):
        review = request.body
        asked = review.pop("request")
        return Reply(200, {**review, "response": {"uid": asked["uid"], **judge(asked)}})

    listener = lab.listen()
    certificate, key = self_signed(listener.getsockname()[0])
    tls = server_tls(folder / "webhook.pem", certificate + key)
    with Server(answer, listener, tls, keep_alive=True) as server:
        yield {"url": f"{server.url}/", "caBundle": b64encode(certificate).decode()}
