"""Observes k0s, its health, the disk, and this host's Host object."""
