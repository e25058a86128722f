# For spec.config. The ClusterConfig can install any Helm chart, so this is as good as cluster-admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: k0s-agent:coordinator:config
  namespace: kube-system
rules:
  - apiGroups: [k0s.k0sproject.io]
    resources: [clusterconfigs]
    resourceNames: [k0s]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: k0s-agent:coordinator:config
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "k0s-agent:coordinator:config"}
subjects:
  - {kind: ServiceAccount, name: coordinator, namespace: k0s-agent}
