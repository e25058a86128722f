"""The long fault tests, which `make faults` runs."""
