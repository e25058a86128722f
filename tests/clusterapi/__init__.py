"""Cluster API's side of the hooks, for the unit tests and the lab."""
