"""What the API servers' metrics say of deprecated APIs. The labels are those of a real kube-apiserver 1.31."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.api.errors import AgentError
from agent.coordinator import apiusage
from agent.coordinator.apiusage import DEPRECATED, REQUESTS, UsageReader, deprecated_apis, read_api_usage
from agent.k0s.version import Minor
from agent.rollout.cluster.snapshot import DeprecatedApi

GROUP = "flowcontrol.apiserver.k8s.io"


def requests(verb, count=1, scope="resource", version="v1beta3", dry_run="", subresource=""):
    labels = f'code="200",component="apiserver",dry_run="{dry_run}",group="{GROUP}",resource="flowschemas"'
    labels += f',scope="{scope}",subresource="{subresource}",verb="{verb}",version="{version}"'
    return f"{REQUESTS}{{{labels}}} {count}\n".encode()


def deprecated(removed="1.32"):
    labels = (
        f'group="{GROUP}",removed_release="{removed}",resource="flowschemas",subresource="",version="v1beta3"'
    )
    return f"{DEPRECATED}{{{labels}}} 1\n".encode()


def flow_schemas(writes):
    return (DeprecatedApi(f"{GROUP}/v1beta3", "flowschemas", Minor(1, 32), writes),)


METRICS = b"# TYPE apiserver_request_total counter\n" + requests("POST") + requests("PUT", 2) + deprecated()


@pytest.mark.parametrize(
    ("line", "writes"),
    [
        *((requests(verb), 1) for verb in ("POST", "PUT", "PATCH", "APPLY", "DELETE")),
        *((requests(verb), 0) for verb in ("GET", "LIST", "WATCH")),
        (requests("PATCH", "1.2e+06", subresource="status"), 1_200_000),
        (requests("APPLY", dry_run="All"), 1),
        (requests("APPLY", version="v1"), 0),
        (requests("DELETE", scope="cluster"), 1),
        pytest.param(requests("DELETE", scope="namespace"), 0, id="the deletion of a namespace"),
    ],
)
def test_which_requests_are_writes(line, writes):
    assert deprecated_apis([line, deprecated()]) == flow_schemas(writes)


def test_an_api_with_no_planned_removal_is_left_out():
    assert deprecated_apis([requests("POST"), deprecated("")]) == ()


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(1, len(METRICS)))
def test_metrics_read_the_same_however_they_are_cut(size):
    assert deprecated_apis(METRICS[at : at + size] for at in range(0, len(METRICS), size)) == flow_schemas(3)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.sampled_from([f"{DEPRECATED}{{", f'{REQUESTS}{{verb="PUT"', f'{REQUESTS}{{verb="PUT"}} ']),
    st.binary() | st.text('{}",=\\ a1#\r').map(str.encode) | st.sampled_from([b"NaN", b"+Inf"]),
)
def test_any_line_is_read_or_refused(start, rest):
    try:
        assert deprecated_apis([start.encode() + rest]) == ()
    except AgentError as error:
        assert "malformed" in error.cause


@pytest.mark.parametrize(
    ("chunk", "said"),
    [
        (lambda _: b"x" * 4096, "line over"),
        (lambda _: b"x\n" * 4096, "larger than"),
        (lambda number: requests("PUT", version=f"v{number}"), "more than 100 APIs"),
    ],
)
def test_endless_metrics_are_refused(monkeypatch, chunk, said):
    monkeypatch.setattr(apiusage, "MOST_BYTES", 1 << 20)
    monkeypatch.setattr(apiusage, "MOST_APIS", 100)

    with pytest.raises(AgentError, match=said):
        deprecated_apis(map(chunk, range(10**9)))


def test_every_server_is_read_and_a_silent_one_is_named(serve, connect, down):
    quiet, used = serve(b""), serve(METRICS)

    found = read_api_usage(connect(quiet), [quiet.url, used.url, down.url])

    assert [each.apis for each in found] == [(), flow_schemas(3), None]
    assert found[2].server == down.url and found[2].problem


def test_the_kubeconfigs_server_stands_in_when_no_controller_can_be_reached(serve, connect, down):
    found = read_api_usage(connect(serve(METRICS)), [down.url])

    assert [each.apis for each in found] == [None, flow_schemas(3)]


def test_a_failed_reading_keeps_the_writes_that_were_seen_and_a_good_one_replaces_them(serve, connect):
    quiet, used = serve(b""), serve(METRICS, (503, b"busy"), b"")
    reader = UsageReader(connect(quiet), (quiet.url, used.url), lambda: None)
    assert reader.usage is None

    readings = [reader.once() and reader.usage[1] for _ in range(3)]

    assert [each.apis for each in readings] == [flow_schemas(3), flow_schemas(3), ()]
    assert [bool(each.problem) for each in readings] == [False, True, False]
