"""The causes that start a run. Each cause makes a plan."""
