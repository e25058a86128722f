"""The host's decisions."""
