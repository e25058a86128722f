"""What the agent assumes of k0s. The same tests run on the stand-in and on real k0s."""
