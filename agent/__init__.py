"""k0s-agent: upgrades a k0s cluster from its hosts."""

__version__ = "0.1.0"
