apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: net
spec:
  predictor:
    model:
      runtime: packwell
      modelFormat: {name: onnx}
      protocolVersion: v2
      storageUri: pvc://models/net
      ports:
        - {name: h2c, containerPort: 8081, protocol: TCP} # The name tells KServe that it is gRPC.
