from pathlib import Path

import certifi
import pytest

from agent.api.errors import BadInput
from agent.kube.client import Client
from agent.kube.kubeconfig import load_service_account


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    first, end, _ = Path(certifi.where()).read_text().partition("-----END CERTIFICATE-----")
    (tmp_path / "ca.crt").write_text(first + end)
    (tmp_path / "token").write_text("first\n")
    return tmp_path


@pytest.mark.parametrize(("host", "server"), [("127.0.0.1", "127.0.0.1:443"), ("::1", "[::1]:443")])
def test_the_server_comes_from_the_environment_and_only_the_pods_ca_is_trusted(
    folder, monkeypatch, host, server
):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", host)

    config = load_service_account(folder)

    assert (config.server, config.tls.cert_store_stats()["x509"]) == (f"https://{server}", 1)


def test_a_token_that_the_kubelet_has_replaced_is_used_at_once(folder, serve):
    server = serve({})
    with Client(lambda: load_service_account(folder), only=server.url) as client:
        client.request("GET", "/version")
        (folder / "next").write_text("second")
        (folder / "next").replace(folder / "token")
        client.request("GET", "/version")

    assert [each.headers["Authorization"] for each in server.requests] == ["Bearer first", "Bearer second"]


def test_outside_a_pod_it_asks_for_a_kubeconfig(folder, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")

    with pytest.raises(BadInput, match=r"this is not a pod.*Give --kubeconfig"):
        load_service_account(folder)


def test_a_pod_with_no_token_is_told_to_mount_one(folder):
    (folder / "token").unlink()

    with pytest.raises(BadInput, match="automountServiceAccountToken"):
        load_service_account(folder)
