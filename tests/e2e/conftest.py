import pytest

pytest.register_assert_rewrite(
    "tests.e2e.guide", "tests.e2e.kit", "tests.e2e.witness", "tests.e2e.schema_cases"
)


@pytest.fixture(autouse=True)
def _no_upgrade_outlives_its_test(request):
    """In a module whose tests share a `lab`."""
    lab = request.getfixturevalue("lab") if "lab" in request.fixturenames else None
    yield
    if lab:
        from tests.e2e.kit import eventually, slots

        eventually(lambda: lab.kubectl("delete", "upgrades.k0s-agent.dev", "--all"), "the API")
        eventually(lambda: not slots(lab), "the slots to be free", 180)
        # The releases that failed in one test would be refused in the next.
        forget = ("delete", "configmap", "-n", "k0s-agent", "decisions", "--ignore-not-found")
        eventually(lambda: lab.kubectl(*forget), "the API")
