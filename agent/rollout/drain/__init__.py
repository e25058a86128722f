"""Moving pods off a Node."""
