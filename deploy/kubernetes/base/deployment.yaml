apiVersion: apps/v1
kind: Deployment
metadata:
  name: conceptserve
spec:
  # `replicas` is not set, since each apply would overrule the autoscaler.
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    spec:
      automountServiceAccountToken: false
      # Service links would add CONCEPTSERVE_* variables, which could be mistaken for settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60 # the drain, then the accepted calls
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: conceptserve }
      containers:
        - name: conceptserve
          image: conceptserve:cpu
          ports:
            - { name: https, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 8002 }
          env:
            # Calls keep arriving until every node has learned that the pod is terminating.
            - { name: CONCEPTSERVE_DRAIN_SECONDS, value: "10" }
            # A Service balances connections, so a new replica is idle until clients reconnect.
            - { name: CONCEPTSERVE_MAX_CONNECTION_SECONDS, value: "30" }
            - { name: CONCEPTSERVE_TLS_CERT, value: /secrets/tls/tls.crt }
            - { name: CONCEPTSERVE_TLS_KEY, value: /secrets/tls/tls.key }
            - { name: CONCEPTSERVE_TOKEN_FILE, value: /secrets/tokens/tokens }
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
          # HTTP, since Kubernetes' gRPC probes don't support TLS.
          startupProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          # No subPath, which would hide a renewed Secret.
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: tls, mountPath: /secrets/tls, readOnly: true }
            - { name: tokens, mountPath: /secrets/tokens, readOnly: true }
            - { name: scratch, mountPath: /tmp } # for the copy of an object store
      volumes:
        - { name: scratch, emptyDir: {} }
        - name: models
          persistentVolumeClaim: { claimName: conceptserve-models, readOnly: true }
        # docs/deployment.md shows how to create these two. 288 is mode 0440.
        - name: tls
          secret: { secretName: conceptserve-tls, defaultMode: 288 }
        - name: tokens
          secret: { secretName: conceptserve-tokens, defaultMode: 288 }
