apiVersion: v1
kind: Service
metadata:
  name: packwell
  labels: {app.kubernetes.io/name: packwell}
spec:
  selector: {app.kubernetes.io/name: packwell}
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: grpc, port: 8081, targetPort: grpc, appProtocol: kubernetes.io/h2c}
