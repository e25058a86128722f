"""The plain values that the adapters give. Decisions import them from here, and so import no adapter."""

from agent.host.act.stage import Bundle, Staged
from agent.host.k0s.install import Install
from agent.host.k0s.process import Process
from agent.host.local.client import Reply

__all__ = ["Bundle", "Install", "Process", "Reply", "Staged"]
