"""Commands that work on manifests alone."""
