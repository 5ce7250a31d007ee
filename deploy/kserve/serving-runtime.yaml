apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: packwell
spec:
  # Not selected automatically: packwell does not run all of ONNX.
  supportedModelFormats:
    - {name: onnx, version: "1", autoSelect: false}
  protocolVersions: [v2, grpc-v2]
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  containers:
    - name: kserve-container
      image: packwell:0.3.0
      workingDir: /var/lib/packwell
      # packwell names a model after its folder, and KServe's clients expect the service's name.
      # The InferenceService's own arguments arrive in "$@".
      command:
        - sh
        - -ec
        - |
          mkdir -p models
          ln -sfn /mnt/models models/{{.Name}}
          exec packwell serve --models models "$@"
        - packwell
      env:
        # Stated, or a Service named packwell would set it to a URL.
        - {name: PACKWELL_PORT, value: "8080"}
        - {name: PACKWELL_GRPC_PORT, value: "8081"}
        # KServe allows a pod 30 s to stop.
        - {name: PACKWELL_SHUTDOWN_DELAY, value: "5"}
        - {name: PACKWELL_DRAIN_TIMEOUT, value: "20"}
      # No `ports`: KServe routes to one, 8080 by default, and an InferenceService may name 8081.
      resources:
        requests: {cpu: "2", memory: 1Gi}
        limits: {cpu: "2", memory: 4Gi}
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 5
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: packwell, mountPath: /var/lib/packwell}
  volumes:
    - {name: packwell, emptyDir: {}}
