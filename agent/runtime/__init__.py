"""What a process of the agent needs to run: the daemon, its config, files, children, YAML and metrics."""
