"""Pure knowledge of k0s versions."""
