apiVersion: apps/v1
kind: Deployment
metadata:
  name: packwell
spec:
  # No `replicas`: the autoscaler owns that, and applying this again would reset it.
  selector:
    matchLabels: {app.kubernetes.io/name: packwell}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: packwell}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      # Otherwise the Service named packwell would set PACKWELL_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40 # The shutdown delay, and 30 s for requests to finish.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: packwell
          image: my-models:v1
          env:
            - {name: PACKWELL_GRPC_PORT, value: "8081"}
            - {name: PACKWELL_STORE, value: /opt/packwell-store}
            - {name: PACKWELL_READ_ONLY, value: "true"}
            - {name: PACKWELL_SCRATCH, value: /var/lib/packwell/scratch}
            # Proxies send requests for a moment after a pod is told to stop.
            - {name: PACKWELL_SHUTDOWN_DELAY, value: "5"}
            - name: PACKWELL_TOKEN
              valueFrom:
                secretKeyRef: {name: packwell, key: token, optional: true}
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 8081}
          resources:
            # The CPU limit sets the number of compute threads.
            requests: {cpu: "2", memory: 1Gi}
            limits: {cpu: "2", memory: 4Gi}
          startupProbe: # Ten minutes, for a large store that must be packed again for this CPU.
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /var/lib/packwell}
      volumes:
        - {name: scratch, emptyDir: {}}
