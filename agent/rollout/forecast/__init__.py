"""Forecasts a run by repeating the coordinator's real decision on a simulated cluster."""
