# Shared by every replica and by whatever publishes models, so it needs a storage class that
# many nodes can mount.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: conceptserve-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 10Gi }
