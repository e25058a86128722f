"""The coordinator's decision, run forward over a pretend cluster."""
