"""What the agent knows of k0s: its versions and their hazards, its flags, its etcd and its service files."""
