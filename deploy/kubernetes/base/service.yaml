# Without the metrics port, which has no TLS or token. Prometheus scrapes the pods.
apiVersion: v1
kind: Service
metadata:
  name: conceptserve
spec:
  ports:
    - { name: https, port: 8000, targetPort: https, appProtocol: https }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: tls }
