apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: packwell
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: packwell}
