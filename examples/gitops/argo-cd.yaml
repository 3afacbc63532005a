# Installs gpushare with Argo CD, from a registry to which you have pushed the image and the chart (docs/gitops.md).
#
#   kubectl apply -f argo-cd.yaml
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: gpushare
  namespace: argocd
  # Deleting the Application then uninstalls gpushare. The CRDs and your GpuShares stay.
  finalizers: [resources-finalizer.argocd.argoproj.io]
spec:
  project: default
  source:
    repoURL: registry.example.com/charts
    chart: gpushare
    targetRevision: 0.2.0
    helm:
      valuesObject:
        image: {repository: registry.example.com/gpushare}
  destination:
    server: https://kubernetes.default.svc
    namespace: gpushare-system
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, ServerSideApply=true, PruneLast=true]
    managedNamespaceMetadata:
      labels: {pod-security.kubernetes.io/enforce: privileged}
