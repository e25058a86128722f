"""Facts about k0s versions. Nothing in this package does I/O."""
