apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: conceptserve
labels:
  - pairs: { app.kubernetes.io/name: conceptserve }
    includeSelectors: true
resources:
  - namespace.yaml
  - models.yaml
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - autoscaler.yaml
