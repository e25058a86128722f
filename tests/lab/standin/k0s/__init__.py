"""A stand-in for k0s that supervises real etcd, Kubernetes and containerd on a lab host."""
