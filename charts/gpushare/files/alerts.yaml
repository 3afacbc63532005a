# A Prometheus rule file as it stands. The chart wraps it in a PrometheusRule.
groups:
  - name: gpushare
    rules:
      - alert: GpushareOperatorDown
        expr: absent(gpushare_operator_leading == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of the gpushare operator is leading.
          description: New GPU pods may be refused, and status is out of date. Run `kubectl gpushare doctor`.
      - alert: GpushareSchedulerDown
        expr: absent(gpushare_placement_waiting_pods)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The gpushare scheduler is not running.
          description: New GPU pods stay Pending. Run `kubectl gpushare doctor`.
      - alert: GpushareCertificateNotRenewed
        # A quarter of the certificate's lifetime. It is renewed at half.
        expr: (gpushare_webhook_certificate_expiry_timestamp_seconds > 0) - time() < 648000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The webhook's certificate has not been renewed.
          description: GPU pods will be refused in {{ $value | humanizeDuration }}. Read the operator's log.
      - alert: GpusharePluginDown
        expr: up{job="gpushare", component="plugin"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A gpushare device plugin does not answer.
          description: While {{ $labels.instance }} is down, no GPU container starts on its node.
      - alert: GpusharePluginGone
        expr: max by (node) (gpushare_node_plugin_gone) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A GPU node has no device plugin.
          description: The health of the GPUs of {{ $labels.node }} is unknown. Run `kubectl gpushare doctor`.
      - alert: GpushareEvictionPaused
        expr: max(gpushare_eviction_paused) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: So many GPUs are failed that their pods are not evicted.
          description: Look for a common cause, such as a driver upgrade. Run `kubectl gpushare doctor`.
      - alert: GpushareNodeNotReady
        expr: max by (node) (gpushare_node_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A node offers no GPUs.
          description: "`kubectl describe gpunode {{ $labels.node }}` says why."
      - alert: GpushareNoKillProtection
        expr: max by (node) (gpushare_node_kill_protection) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A killed pod can break its neighbours on a GPU.
          description: "`kubectl describe gpunode {{ $labels.node }}` says why."
      - alert: GpushareGpuUnhealthy
        expr: max by (node, gpu, gpu_index) (gpushare_gpu_healthy) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A GPU has not recovered.
          description: GPU {{ $labels.gpu_index }} of {{ $labels.node }} serves no pod. Run `kubectl gpushare doctor`.
      - alert: GpushareGpuFault
        expr: sum by (node, gpu, gpu_index) (increase(gpushare_gpu_faults_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A fault broke the pods on a GPU.
          description: The events of the GpuNode {{ $labels.node }} name the pods of GPU {{ $labels.gpu_index }}.
      - alert: GpushareGpuFaultsRepeat
        expr: max by (node, gpu, gpu_index) (gpushare_gpu_faults_repeat) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A GPU keeps faulting, and the cause has not been found.
          description: The events of the GpuNode {{ $labels.node }} name the pods of GPU {{ $labels.gpu_index }}.
      - alert: GpusharePodQuarantined
        expr: max by (namespace, pod) (gpushare_container_quarantined) > 0
        labels: {severity: warning}
        annotations:
          summary: A pod was shown to fault its GPU, and is kept apart.
          description: Run `kubectl gpushare doctor {{ $labels.pod }} -n {{ $labels.namespace }}`.
      - alert: GpushareFewContexts
        expr: max by (node, gpu, gpu_index) (gpushare_gpu_mps_contexts) >= 44
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A GPU has almost no MPS contexts left.
          description: Run `kubectl gpushare doctor` to see who has those of GPU {{ $labels.gpu_index }} of {{ $labels.node }}.
      - alert: GpushareExternalMemory
        expr: max by (node, gpu, gpu_index) (gpushare_gpu_memory_external_bytes) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Processes that have no share take a GPU's memory.
          description: "`nvidia-smi` on {{ $labels.node }} lists the processes of GPU {{ $labels.gpu_index }}."
      - alert: GpushareMemoryExceeded
        expr: sum by (namespace, pod, container) (increase(gpushare_container_memory_kills_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A process was killed for taking its container past its share.
          description: Run `kubectl gpushare doctor {{ $labels.pod }} -n {{ $labels.namespace }}`.
      - alert: GpushareProcessOutsideMps
        expr: max by (namespace, pod, container) (gpushare_container_processes_outside_mps) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A process of a share runs outside MPS, and slows its neighbours.
          description: Run `kubectl gpushare doctor {{ $labels.pod }} -n {{ $labels.namespace }}`.
      - alert: GpusharePodsWaiting
        expr: max by (namespace, share) (gpushare_share_waiting_pods) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Pods of a share do not start.
          description: "`kubectl describe gpushare {{ $labels.share }} -n {{ $labels.namespace }}` says why."
