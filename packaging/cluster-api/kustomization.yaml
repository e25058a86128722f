apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rights.yaml
  - extension.yaml
  - certificate.yaml
  - registration.yaml
