"""A cluster of real hosts on one machine. See docs/lab.md."""
