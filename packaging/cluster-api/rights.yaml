apiVersion: v1
kind: Namespace
metadata:
  name: k0s-agent-capi
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: extension
  namespace: k0s-agent-capi
---
# Everywhere: it checks each request against its Machine, and finds its own work again after a restart.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: k0s-agent:machines
rules:
  - apiGroups: [cluster.x-k8s.io]
    resources: [machines]
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: k0s-agent:machines
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "k0s-agent:machines"}
subjects:
  - {kind: ServiceAccount, name: extension, namespace: k0s-agent-capi}
---
# Bound nowhere. Bind it in each namespace whose Clusters the extension is to upgrade.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: k0s-agent:clusters
rules:
  # CLUSTER-kubeconfig. A rule cannot match the end of a name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [k0s-agent]
    verbs: [get]
  # To exempt one from remediation, to end the update of one that has no Node, and to take a version back.
  - apiGroups: [cluster.x-k8s.io]
    resources: [machines]
    verbs: [patch]
  # Whether they are paused, and still want the version.
  - apiGroups: [cluster.x-k8s.io]
    resources: [clusters, machinedeployments]
    verbs: [get]
  - apiGroups: [controlplane.cluster.x-k8s.io]
    resources: [k0scontrolplanes]
    verbs: [get]
  # Which build of k0s a plain Kubernetes version means.
  - apiGroups: [bootstrap.cluster.x-k8s.io]
    resources: [k0sworkerconfigs]
    verbs: [get]
---
# The settings for all clusters.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: settings
  namespace: k0s-agent-capi
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [k0s-agent]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: settings
  namespace: k0s-agent-capi
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: settings}
subjects:
  - {kind: ServiceAccount, name: extension, namespace: k0s-agent-capi}
