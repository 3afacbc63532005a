# The most that the pods of one namespace may hold: 24 GiB in shares, one whole GPU, and one GPU kept by isolation.
#
#   kubectl apply -n TEAM -f quota.yaml
#   kubectl describe -n TEAM resourcequota gpus
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpus
  labels:
    # An isolated share of 1 GiB keeps a whole GPU from others, and counts only 1 below. gpushare's scheduler reads this.
    gpushare.dev/max-isolated-gpus: "1"
spec:
  hard:
    # Plain numbers: the unit is in the resource's name.
    requests.gpushare.dev/memory-gib: "24"
    requests.gpushare.dev/gpu: "1"
    # A quota limits only the names that it lists. If the chart's wholeGpuResource is this name, swap the two numbers.
    requests.nvidia.com/gpu: "0"
