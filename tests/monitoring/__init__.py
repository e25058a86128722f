"""Tests of packaging/monitoring with the real Prometheus and promtool, and the helpers that run them."""
