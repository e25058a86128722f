"""The objects that the agent reads and writes, as typed data."""
