# The one image of every part: `cargo xtask image` builds it.
image:
  repository: gpushare
  # Empty: the chart's appVersion.
  tag: ""
  # As sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
# Secrets of the release's namespace, as [{name: ...}]. The sidecar is pulled with its own pod's secrets.
imagePullSecrets: []

# Labels for every object of the chart, and for its pods. Changing one makes the keepers outdated.
commonLabels: {}

# Add the SecurityContextConstraints for the plugin and the keeper, and let OpenShift choose the scheduler's user.
# null: if the cluster is OpenShift, which `helm template` cannot tell.
openShift: null

crds:
  # Install and upgrade the CRDs with the release. They stay after an uninstall, and so do your GpuShares.
  install: true

# The resource under which whole GPUs are offered. nvidia.com/gpu replaces NVIDIA's device plugin for existing manifests.
wholeGpuResource: gpushare.dev/gpu

driver:
  # The node's folder that holds the NVIDIA driver. Empty: the first of /run/nvidia/driver,
  # /home/kubernetes/bin/nvidia, /usr/local/nvidia and / that has it.
  root: ""
  # How the driver reaches a container: Runtime (the NVIDIA container runtime), CDI, or Mounts (plain mounts of its
  # files). Auto: each node's plugin chooses one that works there.
  injection: Auto
  # With CDI: the kind of the devices in the node's CDI specs, which must name them by UUID.
  cdiKind: nvidia.com/gpu
  # NVIDIA's GPU Operator manages the driver. Before it replaces one, it then evicts gpushare's GPU pods and waits for
  # the plugin to leave. The plugin runs only on nodes labelled nvidia.com/gpu.deploy.client=true, as 26.7 labels them.
  # The GPU Operator needs its own value driver.upgradePolicy.gpuPodDeletion.deleteEmptyDir=true for that.
  gpuOperator: false

# What a GpuShare gets for the fields that it leaves out.
defaults:
  # The cap on a process's streaming multiprocessors. A share with more of the card than this gets 25, 50 or 100.
  # Under most caps cuBLAS gives wrong results on an H100 SXM or H200, so there it is lowered to a safe one (12, 25, 50
  # and 100 are safe). On other GPUs of compute capability 9.0 or later, which are untested, the default is no cap.
  computeLimitPercent: 50
  # The most that a pod's private /dev/shm can hold. Only what is stored there takes memory.
  shmSize: 2Gi

# What admission adds to each pod that asks for a share or a whole GPU.
workloads:
  # For the taints of your GPU nodes.
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # For pods that name none. Set it to use the NVIDIA runtime where that is not the nodes' default.
  runtimeClassName: ""
  # In share pods, cuBLAS runs small matrix products on few SMs. A container's own GPUSHARE_LEAN_KERNELS, on or off, wins.
  leanKernels: true
  # Share pods measure the time for which they have work on the GPU. A container's own GPUSHARE_BUSY_TIME, on or off, wins.
  busyTime: true

# The container that admission adds to each share pod.
sidecar:
  # In a Guaranteed pod the requests are raised to the limits, and in a BestEffort pod both are left out.
  # A pod that has no CPU limit gets none. For one that has, a higher limit here makes its start quicker.
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {cpu: 100m, memory: 64Mi}

# The admission webhook, and the controllers for GpuShares and GPU nodes.
operator:
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  # Every pod of the chart also selects kubernetes.io/os=linux and kubernetes.io/arch=amd64.
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  # Also for the Job that cleans up after an uninstall.
  podAnnotations: {}

webhook:
  # The operator's port for the API server. The firewall of a private GKE cluster already opens this one.
  port: 10250
  # How long each serving certificate and its CA are valid. Both are replaced after half of it. 30 days.
  certificateLifetimeSeconds: 2592000

# What happens to the pods of a GPU that stays Failed.
eviction:
  # Evict those that have a controller, and warn the others.
  enabled: true
  # How long the GPU must have been Failed without a break.
  afterSeconds: 30
  # Evict nothing while several GPUs, and more than this percentage of the cluster's, are Failed. 100: always evict.
  maxFailedPercent: 50

uninstall:
  # Let `helm uninstall` go ahead while share pods run, which breaks their GPU processes. Set it with an upgrade first.
  force: false

# The plugin and the keeper, which run on the nodes labelled gpushare.dev/enabled=true.
node:
  # The kubelet's root folder, which holds pod-resources/.
  kubeletRoot: /var/lib/kubelet
  # The folder with the kubelet's registration socket. Most distributions keep it here even if they move the root.
  devicePluginDir: /var/lib/kubelet/device-plugins
  # How many nodes an upgrade may take out of service at once: a number, or a percentage that is rounded up. The rollout
  # of plugins and keepers stops while that many upgraded nodes do not serve.
  maxUnavailable: 10%
  # A node must match this too. The keeper leaves one that no longer does at once, which breaks its share pods.
  nodeSelector: {}
  # The same holds for this.
  affinity: {}
  tolerations:
    - operator: Exists

plugin:
  # On nodes labelled gpushare.dev/mode=whole, tell the kubelet's Topology Manager each GPU's NUMA node.
  reportNuma: false
  resources:
    requests: {cpu: 20m, memory: 128Mi}
  podAnnotations: {}

keeper:
  # How long a dead client's GPU descriptors are held, so that its kernels finish instead of breaking its neighbours.
  # It must exceed your longest kernel. The client's memory stays taken meanwhile. 0 turns the protection off.
  holdSeconds: 5
  # The keeper has no limits: if it were killed, every MPS client on the node would break.
  requests: {cpu: 20m, memory: 256Mi}
  podAnnotations: {}

# The scheduler `gpushare`: the stock kube-scheduler, and beside it the operator's placement.
scheduler:
  # Without it pods can fail on nodes with several GPUs, and placement, isolation and gpuModels have no effect.
  enabled: true
  # With more than one, a leader is elected and the others stand by.
  replicas: 1
  # The most GPUs that one namespace's shares may occupy with isolation. null: no limit. The label
  # gpushare.dev/max-isolated-gpus on the namespace or its ResourceQuota overrides it.
  maxIsolatedGpus: null
  image:
    repository: registry.k8s.io/kube-scheduler
    # Empty: the cluster's own version, as vX.Y.Z.
    tag: ""
    # As sha256:..., in place of the tag. Change it whenever you upgrade Kubernetes.
    digest: ""
    pullPolicy: IfNotPresent
  # For kube-scheduler.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  placementResources:
    requests: {cpu: 20m, memory: 64Mi}
  # Empty: the operator's.
  nodeSelector: {}
  # Empty: the operator's nodeAffinity.
  affinity: {}
  # Empty: the operator's.
  tolerations: []
  # Empty: the operator's.
  priorityClassName: ""
  podAnnotations: {}

# NetworkPolicies for the chart's pods. The keeper's allows nothing.
networkPolicy:
  enabled: false
  # Who may call the webhook, as a NetworkPolicy's peers. They must cover the API server. Empty: anyone.
  webhookFrom: []
  # Who may read the metrics, as a NetworkPolicy's peers. Empty: anyone.
  metricsFrom: []
  # Egress rules that let the pods reach the API server. Empty: DNS, and the ports 443, 6443, 8443 and 16443 of any host.
  egress: []

# Objects for a monitoring stack that you already run. The metrics themselves are always served.
monitoring:
  # Labels for the PodMonitor and the PrometheusRule. kube-prometheus-stack selects by {release: ITS-RELEASE-NAME}.
  labels: {}
  podMonitor:
    # Have the Prometheus Operator scrape the operator, the scheduler and the plugins.
    enabled: false
    # The time between two scrapes.
    interval: 30s
  alerts:
    # Add alert rules, as a PrometheusRule.
    enabled: false
    # The names of alerts to leave out.
    omit: []
  dashboard:
    # Add a Grafana dashboard, as a ConfigMap.
    enabled: false
    # The labels by which Grafana's sidecar finds it.
    labels: {grafana_dashboard: "1"}
