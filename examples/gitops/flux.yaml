# Installs gpushare with Flux, from a registry to which you have pushed the image and the chart (docs/gitops.md).
#
#   kubectl apply -f flux.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: gpushare-system
  labels: {pod-security.kubernetes.io/enforce: privileged}
  # Deleting the namespace would stop the keepers even while the uninstall is refused.
  annotations: {kustomize.toolkit.fluxcd.io/prune: disabled}
---
apiVersion: source.toolkit.fluxcd.io/v1
kind: OCIRepository
metadata:
  name: gpushare
  namespace: gpushare-system
spec:
  interval: 1h
  url: oci://registry.example.com/charts/gpushare
  ref: {tag: 0.2.0}
  layerSelector: {mediaType: application/vnd.cncf.helm.chart.content.v1.tar+gzip, operation: copy}
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: gpushare
  namespace: gpushare-system
spec:
  interval: 1h
  chartRef: {kind: OCIRepository, name: gpushare}
  # A keeper is not updated while its node has share pods, and a node that is down has no ready plugin. An upgrade must
  # not fail for either.
  upgrade: {disableWait: true}
  values:
    image: {repository: registry.example.com/gpushare}
