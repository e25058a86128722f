"""`k0s-agent cluster-api`: serves Cluster API's runtime hooks over HTTPS."""

import asyncio
import logging
import re
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import TypeVar

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from agent.api import kinds
from agent.api.errors import AgentError, BadInput
from agent.api.meta import MANAGER, Json
from agent.clusterapi import protocol
from agent.clusterapi.certificate import Certificate
from agent.clusterapi.hooks import Hooks
from agent.clusterapi.management import Management
from agent.clusterapi.rounds import Rounds
from agent.clusterapi.updater import Updater
from agent.kube.client import UNREADABLE, Client
from agent.kube.kubeconfig import load_kubeconfig, load_service_account

T = TypeVar("T")
log = logging.getLogger(__name__)

# A request holds two bootstrap configs, with their files, and etcd stores no object of more than 1.5 MiB.
LARGEST_REQUEST = 4 << 20
_PATIENCE = protocol.TIMEOUT - 5
_HOOKS_AT_ONCE = 32
# Anyone who reaches the port can start a body and never finish it, so only a few large bodies are read at a
# time. A request of ordinary size does not wait for them.
_ORDINARY_REQUEST = 128 << 10
_LARGE_REQUESTS_AT_ONCE = 2
_MOST_CONNECTIONS = 256
# Go's client drops an idle connection after 90 s. If the server did so first, a call could fail as it is sent.
_KEEP_ALIVE = 120


def serve(listen: str, cert_dir: Path, kubeconfig: Path | None) -> int:
    address = _address(listen)
    certificate = Certificate(cert_dir)
    # Fail at once on invalid credentials. An API server that does not answer yet is no reason to exit.
    _ = load_kubeconfig(kubeconfig) if kubeconfig else load_service_account()
    management = Management(Client(kubeconfig or load_service_account, manager=MANAGER))
    updater = Updater(management)
    listener = _listen(*address)
    config = uvicorn.Config(
        application(Hooks(management, updater)),
        ssl_context_factory=lambda *_: certificate.context,
        log_config=None,
        log_level=logging.WARNING,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        limit_concurrency=_MOST_CONNECTIONS,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_graceful_shutdown=5,
    )
    threading.Thread(target=Rounds(management, updater).run, name="rounds", daemon=True).start()
    log.info("serving Cluster API's hooks at https://%s", listen)
    uvicorn.Server(config).run([listener])
    return 0


def application(hooks: Hooks) -> Starlette:
    pool, large = ThreadPoolExecutor(_HOOKS_AT_ONCE), asyncio.Semaphore(_LARGE_REQUESTS_AT_ONCE)

    async def discovery(_: Request) -> Response:
        return _response("Discovery", protocol.discovery())

    async def alive(_: Request) -> Response:
        return PlainTextResponse("ok\n")

    routes = [
        Route("/healthz", alive),
        Route(f"/{protocol.API_VERSION}/discovery", discovery, methods=["POST"]),
        _route(protocol.CanUpdateMachine, hooks.can_update_machine, pool, large),
        _route(protocol.CanUpdateMachineSet, hooks.can_update_machine_set, pool, large),
        _route(protocol.UpdateMachine, hooks.update_machine, pool, large),
    ]
    return Starlette(routes=routes, max_body_size=LARGEST_REQUEST)


def _route(shape: type[T], hook: Callable[[T], Json], pool: Executor, large: asyncio.Semaphore) -> Route:
    name = shape.__name__

    def call(body: bytes) -> Response:
        try:
            request = kinds.decode_any_depth(body, shape)
        except UNREADABLE as error:
            return _response(name, protocol.answer("Failure", f"this is no {name}Request: {error}"), 400)
        try:
            return _response(name, hook(request))
        except AgentError as error:
            return _response(name, protocol.answer("Failure", str(error)))

    async def endpoint(request: Request) -> Response:
        try:
            async with asyncio.timeout(_PATIENCE), nullcontext() if _is_ordinary(request) else large:
                return await asyncio.get_running_loop().run_in_executor(pool, call, await request.body())
        except (TimeoutError, ClientDisconnect):
            slow = "the management cluster or the workload cluster is slow to answer"
            waits = shape is protocol.UpdateMachine
            return _response(name, protocol.progress(slow) if waits else protocol.answer("Failure", slow))

    path = f"/{protocol.API_VERSION}/{name.lower()}/{protocol.HANDLERS[name]}"
    return Route(path, endpoint, methods=["POST"])


def _is_ordinary(request: Request) -> bool:
    """Whether the body is known to be small.

    A chunked body may have any size, whatever Content-Length says.
    """
    length = request.headers.get("Content-Length", "0")
    return (
        "Transfer-Encoding" not in request.headers and length.isdecimal() and int(length) <= _ORDINARY_REQUEST
    )


def _response(hook: str, answer: Json, status: int = 200) -> Response:
    if answer["status"] == "Failure":
        log.warning("%s failed: %s", hook, answer["message"])
    body = {"apiVersion": protocol.API_VERSION, "kind": f"{hook}Response", **answer}
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def _address(listen: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[(.+)\]|([^:]*)):([0-9]{1,5})", listen)
    if not found or not 0 < int(found[3]) < 65536:
        raise BadInput(f"--listen {listen!r} is not HOST:PORT", "Give one such as 127.0.0.1:9443, or :9443.")
    return found[1] or found[2], int(found[3])


def _listen(host: str, port: int) -> socket.socket:
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise AgentError(f"cannot listen at {host}:{port}: {error.strerror}") from error
