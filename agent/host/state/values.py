"""The values that staging returns, and the reply to a local rollback."""

import msgspec

from agent.api.meta import Data
from agent.k0s.install import Components


class Staged(Data, frozen=True):
    path: str
    sha256: str
    size: int
    components: Components


class StagedBundle(Data, frozen=True):
    """An image archive that has been verified."""

    path: str
    sha256: str
    size: int
    # The digest of each image, by image name.
    images: dict[str, str]


class Reply(msgspec.Struct, frozen=True):
    message: str
    refused: bool = False
    remedy: str = ""
    # The host already runs its last good version, so no rollback was started.
    already_there: bool = False
