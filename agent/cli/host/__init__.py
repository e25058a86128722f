"""Commands about the host that they run on."""
