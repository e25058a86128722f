"""The extension that carries out Cluster API's in-place updates. It runs in the management cluster."""
