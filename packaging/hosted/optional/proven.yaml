# Gives /proven one address, for the clusters that name this one in spec.follow.provenBy. Either replica answers.
# The same port serves the metrics at every other path, so expose only /proven outside the cluster.
apiVersion: v1
kind: Service
metadata:
  name: proven
  namespace: k0s-agent
spec:
  selector: {app.kubernetes.io/name: k0s-agent-coordinator}
  ports:
    - {name: proven, port: 9853, targetPort: metrics}
