"""The Host objects: which exist, which are selected, and what each is asked."""
