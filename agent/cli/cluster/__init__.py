"""Commands that read or steer the cluster."""
