# Every pod serves one bucket and takes changes, with the plain image. See docs/remote.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: remote.yaml
images:
  - name: my-models
    newName: packwell
    newTag: 0.3.0
