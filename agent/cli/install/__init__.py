"""`agentctl install`, which puts the agent on many hosts through the system's ssh."""
