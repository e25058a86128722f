"""What an operator is told about runs: the Upgrade's status, its warnings, and the history."""
