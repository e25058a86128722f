"""A cluster in memory, on which the product's own decisions run. `python -m tests.sim` runs it under faults."""
