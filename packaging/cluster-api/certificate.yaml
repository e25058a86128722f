# For cert-manager, which Cluster API needs too.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: extension
  namespace: k0s-agent-capi
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: extension
  namespace: k0s-agent-capi
spec:
  secretName: extension-tls
  dnsNames: [extension.k0s-agent-capi.svc]
  subject: {organizations: [k0s-agent]}
  issuerRef: {kind: Issuer, name: extension}
