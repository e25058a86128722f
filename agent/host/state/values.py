"""Re-exports the plain values that the I/O modules return, so that decisions need not import those modules."""

from agent.host.act.stage import Staged, StagedBundle
from agent.host.k0s.install import Install
from agent.host.k0s.process import Process
from agent.host.local.client import Reply

__all__ = ["Install", "Process", "Reply", "Staged", "StagedBundle"]
