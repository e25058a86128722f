"""k0s-agent: upgrades a k0s cluster from its hosts."""

from agent.compat import finder

__version__ = "0.2.0"

finder.install()
