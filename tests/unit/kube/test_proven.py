"""/proven, from the API server of one cluster to the reader in another."""

import json
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from agent.api.errors import AgentError
from agent.coordinator import proven
from agent.host.downloads.releaselist import read_proven
from agent.runtime.config import Config, Metrics
from agent.runtime.metrics.readings import Readings
from agent.runtime.metrics.server import serve

RELEASE = {"version": "v1.33.5+k0s.0", "completed": "2026-01-01T00:00:00Z", "sha256": {"amd64": "a" * 64}}
DOCUMENT = {"format": 1, "made": "2026-01-02T00:00:00Z", "releases": [RELEASE]}


def cluster(renewed_ago=0):
    renewed = (datetime.now(UTC) - timedelta(seconds=renewed_ago)).isoformat()
    record = json.dumps({"format": 1, "completions": [{"release": RELEASE}]})
    objects = {
        "leases": [
            {"metadata": {"name": "coordinator"}, "spec": {"holderIdentity": "c", "renewTime": renewed}}
        ],
        "configmaps": [{"metadata": {"name": "decisions"}, "data": {"decisions.json": record}}],
    }
    return lambda request: {"metadata": {}, "items": objects.get(request.path.rpartition("/")[2], [])}


@pytest.fixture
def controller(cleanup, connect):
    def controller(api):
        readings = Readings(lambda: None, proven.ProvenCache(connect(api)).current)
        server = cleanup.enter_context(serve(Metrics("127.0.0.1:0"), readings))
        cleanup.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_address[1]}/proven"

    return controller


def test_a_controller_that_is_not_the_coordinator_serves_it_and_requests_share_a_reading(
    serve, controller, monkeypatch
):
    monkeypatch.setattr(proven, "REUSED_FOR", 3600)
    api, before = serve(cluster()), datetime.now(UTC).replace(microsecond=0)
    url = controller(api)

    answer, asked = httpx.get(url, trust_env=False), len(api.requests)

    assert (answer.json()["releases"], answer.headers["Cache-Control"]) == ([RELEASE], "no-store")
    assert read_proven(url, Config()).made >= before and len(api.requests) == asked


@pytest.mark.parametrize("fault", [(403, {"message": "hunter2"}), cluster(renewed_ago=600)])
def test_nothing_is_served_from_memory_once_the_api_or_the_coordinator_is_gone(
    serve, controller, monkeypatch, fault
):
    monkeypatch.setattr(proven, "REUSED_FOR", 0)
    api = serve(cluster())
    url = controller(api)
    assert read_proven(url, Config()).releases

    api.replies = [fault]
    answer = httpx.get(url, trust_env=False)

    assert answer.status_code == 503 and "hunter2" not in answer.text


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "damaged"),
        ("<html>", "damaged"),
        ("{}", "missing required field"),
        (json.dumps(DOCUMENT)[:-9], "damaged"),
        (json.dumps(DOCUMENT | {"format": 2}), "has format 2"),
        (json.dumps(DOCUMENT | {"made": "2026-01-02T00:00:00"}), "timezone"),
        (json.dumps(DOCUMENT | {"made": "2025-01-02T00:00:00Z"}), "impossible time"),
        (json.dumps(DOCUMENT | {"made": "9999-12-31T23:59:59Z"}), "impossible time"),
        (" " * (2 << 20), "larger than"),
    ],
    ids=lambda each: each[:20],
)
def test_a_garbled_copy_is_refused_with_its_cause(tmp_path, text, said):
    (tmp_path / "proven.json").write_text(text)

    with pytest.raises(AgentError, match=said):
        read_proven((tmp_path / "proven.json").as_uri(), Config())
