"""The socket through which agentctl speaks to the daemon."""
