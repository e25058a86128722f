"""The `agentctl` and `k0s-agent` commands."""
