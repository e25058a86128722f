"""A large cluster's coordinator decides on a part of it. That may do less than a whole decision, and never more."""

import json

from agent.api.kinds import LEASE
from agent.api.slots import SLOTS_ANNOTATION
from agent.rollout.focus import Focus
from tests.sim.violation import require


def checked(focus, snapshot, whole, turns):
    """The next focus. It goes on from the last for as long as it can, which is longer than a coordinator would."""
    found = focus and focus.decide(snapshot)
    if not found:
        return Focus.of(turns)
    writes, focus = found
    due = {write.key: write for write in whole}
    for write in writes:
        same = write == due.get(write.key)
        fewer = write.kind is LEASE and write.key in due and _grants_fewer(write, due[write.key])
        require(same or fewer, "focus", f"it sends {write}, and a whole decision {due.get(write.key)}")
    return focus


def _grants_fewer(write, whole):
    ours, theirs = (
        json.loads(each.body["metadata"]["annotations"][SLOTS_ANNOTATION]) for each in (write, whole)
    )
    return ours == theirs | {"slots": theirs["slots"][: len(ours["slots"])]}
