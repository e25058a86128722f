apiVersion: runtime.cluster.x-k8s.io/v1beta2
kind: ExtensionConfig
metadata:
  # Under any other name, k0smotron hands its controllers to Autopilot.
  name: inplace-version-update-extensionconfig
  annotations:
    runtime.cluster.x-k8s.io/inject-ca-from-secret: k0s-agent-capi/extension-tls
spec:
  clientConfig:
    service: {name: extension, namespace: k0s-agent-capi, port: 443}
