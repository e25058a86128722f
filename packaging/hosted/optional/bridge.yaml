# For a change of minor to a k0s older than 1.27.14, 1.28.10, 1.29.5 or 1.30.1, during which the
# coordinator keeps worker config in place. Remove it afterwards: it can write any ConfigMap in kube-system.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: k0s-agent:coordinator:bridge
  namespace: kube-system
rules:
  # The names depend on the worker profiles. It never gets one, but it grants that to the kubelets.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [create]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles]
    resourceNames: ["k0s-agent:worker-config"]
    verbs: [patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    resourceNames: ["k0s-agent:worker-config"]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: k0s-agent:coordinator:bridge
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "k0s-agent:coordinator:bridge"}
subjects:
  - {kind: ServiceAccount, name: coordinator, namespace: k0s-agent}
