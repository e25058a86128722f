"""The Unix socket through which agentctl talks to the daemon on the same host."""
