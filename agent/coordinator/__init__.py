"""The half that holds the Lease and touches only the cluster."""
