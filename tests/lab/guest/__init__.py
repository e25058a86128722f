"""Files that run on the hosts."""
