"""The values that a pass works with: the journal, the observation, the memory and the decision."""
