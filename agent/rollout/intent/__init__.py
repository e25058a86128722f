"""What the Upgrades and Freezes ask for, and which Upgrade decides each host's version."""
