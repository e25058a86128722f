"""The coordinator: the half of the agent that holds the Lease, and acts only through the Kubernetes API."""
