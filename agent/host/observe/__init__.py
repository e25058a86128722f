"""Reading k0s, its health, and this host's Host object."""
