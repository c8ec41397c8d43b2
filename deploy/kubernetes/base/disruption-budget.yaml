apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: conceptserve
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # a pod that can't start mustn't block a node's drain
  selector:
    matchLabels: { app.kubernetes.io/name: conceptserve }
