"""The snapshot of the cluster, the hosts in it, and the writes that change it."""
