"""The cluster's record of who decided each host's version, and of the releases that have failed.

It is kept in a ConfigMap, so that it outlives the Upgrades that it names.
"""

NAME = "decisions"
