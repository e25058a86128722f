"""A real Prometheus with the shipped configuration, changed only in its pace and in how it logs in."""

import contextlib
import http.client
import json
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Protocol, Self
from urllib.parse import urlencode

from tests.lab.base import LabError, wait_for

from .programs import program
from .shipped import FOLDER, dashboard_queries, load

__all__ = ["Prometheus", "dashboard_queries"]

_LOOPBACK = "127.0.0.1"
_INTERVAL = "1s"
_FOR = "2s"


class Network(Protocol):
    """What is needed of a `Lab`."""

    def kubeconfig(self) -> Path: ...
    def popen(self, *cmd: object, **options: Any) -> subprocess.Popen[Any]: ...
    def connect(self, address: str, port: int, timeout: float) -> socket.socket: ...


class Prometheus:
    def __init__(self, lab: Network) -> None:
        self._lab = lab

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            # It holds the configuration, so files for discovery go here.
            self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            self._configure()
            self._port = _free_port()
            log = self.folder / "prometheus.log"
            process = self._lab.popen(
                program("prometheus"),
                f"--config.file={self.folder}/prometheus.yaml",
                f"--storage.tsdb.path={self.folder}/data",
                f"--web.listen-address={_LOOPBACK}:{self._port}",
                stdin=subprocess.DEVNULL,
                stdout=cleanup.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            # Pytest shows this if the test fails.
            cleanup.callback(lambda: print(log.read_text()[-4000:]))
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            wait_for("Prometheus to start", lambda: process.poll() is not None or self._is_ready())
            if process.returncode is not None:
                raise LabError(f"Prometheus exited: {log.read_text()[-4000:]}")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def query(self, expr: str) -> list[tuple[dict[str, str], float]]:
        """The labels and the value of each series, now."""
        return [
            (each["metric"], float(each["value"][1])) for each in self._api("query", query=expr)["result"]
        ]

    def firing(self) -> dict[str, list[dict[str, str]]]:
        """By the alert's name, the other labels of each that fires."""
        found: dict[str, list[dict[str, str]]] = {}
        for alert in sorted(self._api("alerts")["alerts"], key=lambda each: sorted(each["labels"].items())):
            if alert["state"] == "firing":
                found.setdefault(alert["labels"].pop("alertname"), []).append(alert["labels"])
        return found

    def targets(self) -> list[tuple[str, str]]:
        """The instance and the health (`up`, `down` or `unknown`) of each. One scraped twice is listed twice."""
        active = self._api("targets")["activeTargets"]
        return sorted((each["labels"]["instance"], each["health"]) for each in active)

    def _configure(self) -> None:
        config, alerts = load(FOLDER / "prometheus.yaml"), load(FOLDER / "alerts.yaml")
        config["global"]["evaluation_interval"] = _INTERVAL
        for job in config["scrape_configs"]:
            job["scrape_interval"] = _INTERVAL
            for discovery in job["kubernetes_sd_configs"]:
                discovery["kubeconfig_file"] = str(self._lab.kubeconfig())
        for group in alerts["groups"]:
            for rule in group["rules"]:
                if "for" in rule:
                    rule["for"] = _FOR
        (self.folder / "prometheus.yaml").write_text(json.dumps(config))
        (self.folder / "alerts.yaml").write_text(json.dumps(alerts))

    def _is_ready(self) -> bool:
        try:
            return self._get("/-/ready")[0] == 200
        except OSError:
            return False

    def _api(self, name: str, **params: str) -> Any:
        status, body = self._get(f"/api/v1/{name}?{urlencode(params)}")
        if status != 200:
            raise LabError(f"Prometheus answered {status} to {name} {params}: {body.decode()}")
        return json.loads(body)["data"]

    def _get(self, path: str) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection(_LOOPBACK, self._port)) as connection:
            connection.sock = self._lab.connect(_LOOPBACK, self._port, 20)
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read()


def _free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]
