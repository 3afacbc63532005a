{{/* The configuration of the second kube-scheduler. */}}
{{- define "gpushare.scheduler.config" -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection: {qps: 100, burst: 200}
# Placement keeps two schedulers from handing out the same room. Leader election only avoids duplicate work.
leaderElection:
  leaderElect: {{ gt (int .Values.scheduler.replicas) 1 }}
  resourceNamespace: {{ .Release.Namespace | quote }}
  resourceName: {{ include "gpushare.name" (list . "scheduler") }}
  retryPeriod: 1s
# A sample of the nodes might miss the one GPU that has room.
percentageOfNodesToScore: 100
podInitialBackoffSeconds: 1
podMaxBackoffSeconds: 1
profiles:
  - schedulerName: gpushare
    plugins:
      # These weights rank a pod's own preferences first, then its share's placement, then a node that has the image.
      score:
        disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}]
        enabled:
          - {name: TaintToleration, weight: 9}
          - {name: NodeAffinity, weight: 6}
          - {name: InterPodAffinity, weight: 6}
          - {name: PodTopologySpread, weight: 6}
      preScore:
        disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}]
    pluginConfig:
      - {name: PodTopologySpread, args: {defaultingType: List}}
extenders:
  - urlPrefix: http://127.0.0.1:8888
    filterVerb: filter
    prioritizeVerb: prioritize
    preemptVerb: preempt
    bindVerb: bind
    weight: 2
    nodeCacheCapable: true
    httpTimeout: 10s
    # The scheduler ignores our resources: it would report only "Insufficient", and preempt pods on any GPU. It must
    # still count a resource that other device plugins serve too.
    managedResources:
      - {name: gpushare.dev/memory-gib, ignoredByScheduler: true}
      - {name: gpushare.dev/sidecar, ignoredByScheduler: true}
      - {name: {{ quote .Values.wholeGpuResource }}, ignoredByScheduler: {{ eq .Values.wholeGpuResource "gpushare.dev/gpu" }}}
{{- end }}
