"""The Prometheus metrics, built at each scrape from what the daemon last observed, and their server.

docs/reference/metrics.md is generated from them. No label holds free text from a Host's status, since a worker
writes that status itself.
"""
