"""Reading, validating and converting manifests, without a cluster."""
