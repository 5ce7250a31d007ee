apiVersion: apps/v1
kind: Deployment
metadata:
  name: packwell
spec:
  template:
    spec:
      containers:
        - name: packwell
          envFrom:
            # PACKWELL_REMOTE, PACKWELL_ADMIN_TOKEN, and any variables of the bucket's cloud.
            - secretRef: {name: packwell-remote}
          env:
            - {name: PACKWELL_STORE, value: /var/lib/packwell/store}
            - {name: PACKWELL_READ_ONLY, value: "false"}
            # Below the volume's limit, which the disk's free space does not show.
            - {name: PACKWELL_MAX_STORE_BYTES, value: "16000000000"}
            - {name: PACKWELL_MEMORY_BUDGET, value: "2000000000"}
          resources:
            requests: {ephemeral-storage: 20Gi}
      volumes:
        - {name: scratch, emptyDir: {sizeLimit: 20Gi}}
