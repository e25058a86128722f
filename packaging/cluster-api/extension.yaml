apiVersion: apps/v1
kind: Deployment
metadata:
  name: extension
  namespace: k0s-agent-capi
spec:
  # It keeps no state, and Cluster API asks again, so a restart loses nothing.
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: k0s-agent-extension}
  template:
    metadata:
      labels: {app.kubernetes.io/name: k0s-agent-extension}
    spec:
      serviceAccountName: extension
      nodeSelector: {kubernetes.io/os: linux}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: extension
          # No image is published. Build one with ../hosted/Containerfile, and name it in a kustomization.
          image: localhost/k0s-agent
          imagePullPolicy: IfNotPresent
          args: [cluster-api, --listen, ":9443", --cert-dir, /tls]
          ports:
            - {name: hooks, containerPort: 9443}
          readinessProbe:
            httpGet: {port: hooks, path: /healthz, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {port: hooks, path: /healthz, scheme: HTTPS}
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests: {cpu: 10m, memory: 96Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: extension-tls}
---
apiVersion: v1
kind: Service
metadata:
  name: extension
  namespace: k0s-agent-capi
spec:
  selector: {app.kubernetes.io/name: k0s-agent-extension}
  ports:
    - {port: 443, targetPort: hooks}
---
# A request can start nothing that Cluster API has not asked for, but its answer names hosts and their troubles.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: extension
  namespace: k0s-agent-capi
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: k0s-agent-extension}
  ingress:
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {cluster.x-k8s.io/provider: cluster-api}
      ports:
        - {port: hooks}
