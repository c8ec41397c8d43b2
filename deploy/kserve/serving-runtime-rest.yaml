# Lets KServe run bundles, over the Open Inference Protocol's REST. A service must name it
# as its `runtime`. See docs/deployment.md.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: conceptserve-rest
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - { name: conceptserve, version: "1", autoSelect: false }
  protocolVersions: [v2]
  containers:
    - name: kserve-container
      image: conceptserve:cpu # the name that you pushed it under
      # KServe routes to one port, so gRPC has a runtime of its own.
      args: [serve, /mnt/models, "--model-name={{.Name}}", --drain-seconds=10]
      ports:
        - { name: http1, containerPort: 8000, protocol: TCP }
      # KServe's default probe only connects, which succeeds while the model is still loading.
      readinessProbe:
        httpGet: { path: /v2/health/ready, port: 8000 }
        periodSeconds: 5
      # Liveness is checked only once the models have loaded, which may take up to 10 minutes.
      startupProbe:
        httpGet: { path: /readyz, port: 8002 }
        periodSeconds: 5
        failureThreshold: 120
      livenessProbe:
        httpGet: { path: /healthz, port: 8002 }
        periodSeconds: 10
        timeoutSeconds: 5
      resources:
        requests: { cpu: "2", memory: 2Gi }
        limits: { cpu: "2", memory: 2Gi }
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
        seccompProfile: { type: RuntimeDefault }
