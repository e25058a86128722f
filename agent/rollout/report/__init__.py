"""What an operator is told of a run, before it and during it."""
