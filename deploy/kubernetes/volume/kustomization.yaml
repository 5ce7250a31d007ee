# Serves a packed store from an existing volume claim, with the plain image.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: store.yaml
images:
  - name: my-models
    newName: packwell
    newTag: 0.3.0
