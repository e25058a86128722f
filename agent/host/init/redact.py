"""The former names of what `agent.api.masking` holds."""

from agent.api.masking import MASK, last_lines
from agent.api.masking import mask as redact

__all__ = ["MASK", "last_lines", "redact"]
