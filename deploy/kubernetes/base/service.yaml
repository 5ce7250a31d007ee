apiVersion: v1
kind: Service
metadata:
  name: packwell
  labels: {app.kubernetes.io/name: packwell}
spec:
  selector: {app.kubernetes.io/name: packwell}
  ports:
    - {name: http, port: 8080, targetPort: http}
