# For drain.disableEviction, which deletes pods whatever their disruption budgets say.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: k0s-agent:coordinator:delete-pods
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: k0s-agent:coordinator:delete-pods
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "k0s-agent:coordinator:delete-pods"}
subjects:
  - {kind: ServiceAccount, name: coordinator, namespace: k0s-agent}
