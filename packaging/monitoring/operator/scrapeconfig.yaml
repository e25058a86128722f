# The job of ../prometheus.yaml, for the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1alpha1
kind: ScrapeConfig
metadata:
  name: k0s-agent
spec:
  scrapeInterval: 30s
  kubernetesSDConfigs:
    - role: Node
    # With k0s's spec.api.externalAddress this finds the load balancer, and not the controllers. Remove it,
    # and add to the spec:   staticConfigs: [{targets: ["192.0.2.1:9853", "192.0.2.2:9853"]}]
    - role: EndpointSlice
      namespaces:
        names: [default]
      selectors:
        - role: EndpointSlice
          label: kubernetes.io/service-name=kubernetes
  relabelings:
    - sourceLabels: [__address__]
      regex: (?:https://)?(.+):\d+
      replacement: ${1}:9853
      targetLabel: __address__
    - sourceLabels: [__address__]
      targetLabel: instance
    # The rules and the dashboard expect this name, and the Operator would choose another.
    - replacement: k0s-agent
      targetLabel: job
