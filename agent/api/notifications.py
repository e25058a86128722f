"""The Secret that says where notifications go, and the ConfigMap that records which are still to be sent."""

import hashlib
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from agent.api.core import ConfigMap, Secret
from agent.api.errors import BadInput
from agent.api.meta import NAMESPACE, Data, decode_versioned

SECRET_NAME = "notify"
OUTBOX_NAME = "notifications"
OUTBOX_KEY = "notifications.json"
OUTBOX_FORMAT = 1
# Each receiver is served by a child process of its own, and all of them may run at once.
MOST_RECEIVERS = 8


class Severity(StrEnum):
    """Apprise's types of notification, which a receiver shows as a colour or an icon."""

    INFO = "info"
    SUCCESS = "success"
    WARNING = "warning"
    FAILURE = "failure"


class Notification(Data):
    # Identifies what has happened, so that it is announced only once.
    key: str
    at: datetime
    severity: Severity
    title: str
    body: str


class Pending(Data):
    notification: Notification
    # The ids of the receivers that have yet to accept the notification.
    receivers: tuple[str, ...]


class Hold(Data):
    """Keeps every coordinator from sending to a receiver: a send is under way, or the last one has failed."""

    until: datetime
    failures: int = 0


class Outbox(Data, kw_only=True):
    format: int = OUTBOX_FORMAT
    # A hash of the Secret's uid. A Secret that is deleted and made again gets an empty outbox.
    secret: str
    # Nothing that happened before this time is sent.
    since: datetime
    # The keys of the notifications that have been queued, oldest first.
    queued: tuple[str, ...] = ()
    pending: tuple[Pending, ...] = ()
    # By the receiver's id.
    holds: dict[str, Hold] = {}


def read_outbox(stored: ConfigMap | None) -> Outbox | None:
    """Decode the queue of unsent notifications from its ConfigMap, or return None if none is stored."""
    if stored is None or OUTBOX_KEY not in stored.data:
        return None
    subject = f"the ConfigMap {NAMESPACE}/{OUTBOX_NAME}"
    remedy = "Delete it. The notifications that it held are then lost."
    return decode_versioned(stored.data[OUTBOX_KEY], Outbox, subject, OUTBOX_FORMAT, remedy)


class Receiver(NamedTuple):
    # The line of the Secret's `urls`, by which the log names this receiver.
    line: int
    url: str


class NotifySettings(NamedTuple):
    # A hash of the Secret's uid.
    secret: str
    created: datetime | None
    # By an id that does not reveal the URL.
    receivers: dict[str, Receiver]
    cluster: str | None = None
    # The kubeconfig context for the suggested commands.
    context: str | None = None


def read_settings(secret: Secret) -> NotifySettings:
    """Read from the Secret where notifications go: one Apprise URL to a line, with `#` for a comment."""
    subject, uid = f"the Secret {NAMESPACE}/{SECRET_NAME}", secret.metadata.uid
    if "urls" not in secret.data:
        raise BadInput(f"{subject} has no key `urls`", "Put Apprise URLs there, one to a line.")
    texts = {key: value.decode("utf-8-sig", errors="replace") for key, value in secret.data.items()}
    lines = enumerate(map(str.strip, texts["urls"].splitlines()), start=1)
    # The uid salts each id, so that someone who may read only the outbox cannot test guesses of a password.
    receivers = {_hash(uid + url): Receiver(line, url) for line, url in lines if url and url[0] != "#"}
    if len(receivers) > MOST_RECEIVERS:
        raise BadInput(f"{subject} has more than {MOST_RECEIVERS} URLs", "Remove some of them.")
    cluster, context = (texts.get(key, "").strip() or None for key in ("cluster", "context"))
    return NotifySettings(_hash(uid), secret.metadata.creation_timestamp, receivers, cluster, context)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
