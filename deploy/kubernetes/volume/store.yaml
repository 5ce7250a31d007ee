apiVersion: apps/v1
kind: Deployment
metadata:
  name: packwell
spec:
  template:
    spec:
      containers:
        - name: packwell
          volumeMounts:
            # To roll out, pack into a new folder of the volume and name it here.
            - {name: store, mountPath: /opt/packwell-store, subPath: v1, readOnly: true}
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: packwell-stores, readOnly: true}
