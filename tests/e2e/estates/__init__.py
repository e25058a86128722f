"""The guides in docs/estates, followed in the lab."""
