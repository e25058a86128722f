"""Pure decisions of the coordinator: a snapshot of the cluster in, writes out."""
