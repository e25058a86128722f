"""The health of the components that k0s runs for the whole cluster."""
