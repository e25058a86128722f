"""What a person asks of a run. Requests live in annotations, so that re-applying a manifest undoes none."""

import msgspec

from agent.api.meta import GROUP, Data
from agent.api.upgrade import Upgrade

# On an Upgrade: `Requests` as JSON.
REQUESTS_ANNOTATION = f"{GROUP}/requests"
# On a Host, since a slot can outlive its Upgrade: the id of the slot that a person gave up.
RELEASED_ANNOTATION = f"{GROUP}/released"


class Requests(Data, omit_defaults=True):
    run: int
    pause: bool = False
    abort: bool = False
    retry: bool = False
    skip: tuple[str, ...] = ()
    # The host to take back to its kept binary.
    rollback: str = ""


def requests_for(upgrade: Upgrade) -> Requests:
    """The requests that name the Upgrade's current run. Those for an earlier run have lapsed."""
    none = Requests(run=upgrade.status.run.id if upgrade.status.run else 0)
    try:
        found = msgspec.json.decode(upgrade.metadata.annotations[REQUESTS_ANNOTATION], type=Requests)
    except (KeyError, msgspec.DecodeError, RecursionError):
        return none
    return found if found.run == none.run else none
