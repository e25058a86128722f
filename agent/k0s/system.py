"""The components that k0s runs for the whole cluster, apart from etcd and the API server."""

NAMESPACE = "kube-system"
# Every controller runs both of these. Only one copy of each is active, elected through a Lease of the same name.
ELECTED = ("kube-scheduler", "kube-controller-manager")
# The controller that holds this Lease, in kube-node-lease, applies the stacks.
LEADER_LEASE = "k0s-endpoint-reconciler"
# A stack is a folder of manifests. These are k0s's own; a site may add others.
STACK_LABEL = "k0s.k0sproject.io/stack"
STACKS = ("calico", "coredns", "konnectivity", "kubeproxy", "kuberouter", "metrics", "metricserver")
DAEMON_SETS = frozenset(
    f"{NAMESPACE}/{name}" for name in ("calico-node", "konnectivity-agent", "kube-proxy", "kube-router")
)
STACK_SELECTOR = f"{STACK_LABEL} in ({','.join(STACKS)})"
# Each of the leader Leases above is renewed at least twice within this many seconds.
RENEWED_WITHIN = 10
