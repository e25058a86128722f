"""The former name of `agent.api.masking.mask`."""

from agent.api.masking import mask as shown

__all__ = ["shown"]
