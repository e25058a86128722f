"""Re-exports the plain values that the I/O modules return, so that decisions need not import those modules."""

from agent.host.act.stage import Staged, StagedBundle
from agent.host.local.client import Reply
from agent.k0s.install import Install
from agent.k0s.process import Process

__all__ = ["Install", "Process", "Reply", "Staged", "StagedBundle"]
