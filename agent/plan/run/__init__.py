"""A run: when it starts, each host's step, and what halts it."""
