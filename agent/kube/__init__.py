"""A thin Kubernetes client."""
