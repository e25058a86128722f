"""Downloads, verifies and keeps what a host installs: k0s binaries, image bundles and system images."""
