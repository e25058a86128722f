"""Changing the host: staging, placing files, hooks, directories and child processes."""
