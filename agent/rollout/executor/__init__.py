"""Carries out a run's plan: each host's step, the gates before a turn, and the faults that halt the run."""
