"""Whole runs, on each shape of cluster."""
