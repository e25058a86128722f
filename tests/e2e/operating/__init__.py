"""Installing, updating, confining, steering and watching the agent."""
