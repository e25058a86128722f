"""`rollback --local` leads to the last good version, and no further."""

from msgspec.structs import replace

from agent.api.host import Role
from agent.host.checks.beforeswitch import version_to_go_back_to
from tests.unit.place.test_kept import A, B, Box, C


def test_a_host_that_rolled_itself_back_goes_no_further(tmp_path):
    box = Box(tmp_path)
    box.switch(B, good=A)
    box.switch(C, fails=True, good=B)

    assert version_to_go_back_to(box.install, B, None) is None


def test_a_host_that_never_got_its_turn_stays_on_what_the_cluster_calls_good(tmp_path):
    box = Box(tmp_path)
    box.switch(B, good=A)

    assert [version_to_go_back_to(box.install, B, named) for named in (A, B)] == [A, None]


def test_a_worker_passes_over_a_stop_and_a_controller_goes_back_one_minor(tmp_path):
    box, target = Box(tmp_path), "v1.34.0+k0s.0"
    box.switch(B, good=A)
    box.switch(target, good=A)

    assert version_to_go_back_to(replace(box.install, role=Role.WORKER), target, None) == A
    assert version_to_go_back_to(replace(box.install, role=Role.CONTROLLER), target, None) == B
