"""Carrying out one order: switch, verify, probation, and the way back."""
