apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: flowers # also the model's name in requests
spec:
  predictor:
    model:
      modelFormat: { name: conceptserve }
      # For REST, set conceptserve-rest and v2.
      runtime: conceptserve
      protocolVersion: grpc-v2
      # One model's folder of versions, or one bundle.
      storageUri: pvc://conceptserve-models/flowers
