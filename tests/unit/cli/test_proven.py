import json
from datetime import UTC, datetime

from agent.api.proven import proven_in
from tests.unit.kube.test_proven import RELEASE


def test_what_it_prints_can_be_published_as_it_is(api, agentctl):
    api.objects["configmaps"] = {}
    record = json.dumps({"completions": [{"release": RELEASE}]})
    api.put("configmaps", "decisions", {"data": {"decisions.json": record}})
    api.time = datetime.now(UTC).replace(microsecond=0)

    printed = agentctl("proven").out

    assert (proven_in(printed, "it").made, json.loads(printed)["releases"]) == (api.time, [RELEASE])
    assert agentctl("proven", "-o", "json").out == printed


def test_it_prints_no_document_while_nothing_would_notice_a_failure(api, agentctl):
    api.objects["leases"].clear()

    done = agentctl("proven")

    assert (done.status, done.out, "has no coordinator" in done.err) == (1, "", True)


def test_the_status_fails_and_names_a_source_of_proof_that_cannot_be_used(api, agentctl):
    proof = {"source": "https://staging.example/proven", "problem": "it is stale"}
    api.upgrade()
    api.status("Complete", follow={"source": "a", "proof": proof})

    done = agentctl("status", "--cluster")

    assert done.status == 1 and "https://staging.example/proven cannot be used: it is stale" in done.out
