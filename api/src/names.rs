//! Labels, annotations, resources, variables and paths. Users' manifests and running pods depend on every one.

/// Pod label: the `GpuShare` that the pod joins.
pub const SHARE_LABEL: &str = "gpushare.dev/share";
/// Node label: `true` lets gpushare hand out the node's GPUs.
pub const ENABLED_LABEL: &str = "gpushare.dev/enabled";
/// Node label: `whole` or `shared` fixes how the node's GPUs are handed out.
pub const MODE_LABEL: &str = "gpushare.dev/mode";
/// Node label of NVIDIA's GPU Operator: any value but `true` asks other software to release the driver.
pub const DRIVER_CLIENT_LABEL: &str = "nvidia.com/gpu.deploy.client";
/// Node label, kept by the operator: `true` keeps the keeper on a node that still has MPS clients.
pub const KEEPER_LABEL: &str = "gpushare.dev/keeper";
/// Node labels, kept by the operator: this and a model's name, such as `NVIDIA-L4`, with the number of such GPUs.
pub const MODEL_LABEL_PREFIX: &str = "model.gpushare.dev/";
/// Node annotation: the UUIDs, with commas between, of failed GPUs that are no longer to be reported.
pub const REMOVED_GPUS_ANNOTATION: &str = "gpushare.dev/removed-gpus";

/// Label of the chart's own pods: which part of gpushare they are.
pub const COMPONENT_LABEL: &str = "app.kubernetes.io/component";

/// Label of a Namespace or of a ResourceQuota in it: the most GPUs that its shares may occupy with `isolation`.
pub const MAX_ISOLATED_GPUS_LABEL: &str = "gpushare.dev/max-isolated-gpus";

/// Pod annotation, written by its user: the GPU models that it accepts, with commas between. A share's `gpuModels` wins.
pub const GPU_MODELS_ANNOTATION: &str = "gpushare.dev/gpu-models";
/// Pod annotation of kubectl's: the container that gets the share, unless something else says which.
pub const DEFAULT_CONTAINER_ANNOTATION: &str = "kubectl.kubernetes.io/default-container";
/// Pod annotation: the [`crate::record::Record`] of its admission.
pub const RECORD_ANNOTATION: &str = "gpushare.dev/admitted";
/// Pod annotation: the text of a share container's `/etc/ld.so.preload`.
pub const PRELOAD_ANNOTATION: &str = "gpushare.dev/preload";
/// Pod annotation: the [`crate::plan::Plan`], which names the GPUs that placement chose.
pub const PLANNED_GPU_ANNOTATION: &str = "gpushare.dev/planned-gpu";
/// Pod annotation: the compute limit in force, where it depends on the GPU. [`COMPUTE_LIMIT_ENV`] then refers to it.
/// Admission writes a limit that is safe on any GPU, and placement replaces it once it has chosen one.
pub const COMPUTE_LIMIT_ANNOTATION: &str = "gpushare.dev/compute-limit-percent";
/// Pod annotation, written at bind: a pod from the same template was shown to fault a GPU, so this one gets an MPS
/// server of its own.
pub const QUARANTINED_ANNOTATION: &str = "gpushare.dev/quarantined";
/// Pod annotation: the node on which pods were evicted for it.
pub const NOMINATED_NODE_ANNOTATION: &str = "gpushare.dev/nominated-node";
/// Pod annotation: the GPUs of that node that `kubectl gpushare defrag` holds for it, and when it last renewed that.
pub const NOMINATED_GPUS_ANNOTATION: &str = "gpushare.dev/nominated-gpus";
/// Pod annotation: when placement last made the scheduler retry the pending pod.
pub const RETRY_ANNOTATION: &str = "gpushare.dev/retried-at";

/// One GiB of one GPU, through MPS.
pub const MEMORY_RESOURCE: &str = "gpushare.dev/memory-gib";
/// A whole GPU, unless the chart gives it another name.
pub const WHOLE_RESOURCE: &str = "gpushare.dev/gpu";
/// No node offers it, and pods ask for none of it. Before a driver upgrade, NVIDIA's GPU Operator evicts the pods that
/// name a resource that begins like this one.
pub const EVICTION_MARKER_RESOURCE: &str = "nvidia.com/gpu.gpushare";
/// Gives the sidecar the device plugin's socket.
pub const SIDECAR_RESOURCE: &str = "gpushare.dev/sidecar";

pub const SIDECAR_CONTAINER: &str = "gpushare";

/// CUDA's memory limit for each process. Its value comes from [`memory_limit`].
pub const MEMORY_LIMIT_ENV: &str = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";
pub const COMPUTE_LIMIT_ENV: &str = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";
pub const PRIORITY_ENV: &str = "CUDA_MPS_CLIENT_PRIORITY";
pub const PIPE_DIRECTORY_ENV: &str = "CUDA_MPS_PIPE_DIRECTORY";
pub const VISIBLE_DEVICES_ENV: &str = "NVIDIA_VISIBLE_DEVICES";
/// Names a library that CUDA calls as it starts. In a share container that is [`CUDA_HOOK_LIBRARY`].
pub const CUDA_HOOK_ENV: &str = "CUDA_INJECTION64_PATH";
/// The socket on which that library asks whether the process may start CUDA.
pub const START_SOCKET_ENV: &str = "GPUSHARE_START_SOCKET";
/// For how long it asks again while that socket gives no answer.
pub const START_RETRY_ENV: &str = "GPUSHARE_START_RETRY_SECONDS";
pub const USABLE_MEMORY_ENV: &str = "GPUSHARE_MEMORY_MIB";
pub const MEMORY_FRACTION_ENV: &str = "GPUSHARE_MEMORY_FRACTION";
pub const PYTHON_SPAWN_ENV: &str = "GPUSHARE_PYTHON_SPAWN";
/// `on` or `off`. It is set only when the share sets `engineSizing`.
pub const ENGINE_SIZING_ENV: &str = "GPUSHARE_ENGINE_SIZING";
/// `on` or `off`: whether small matrix products get an SM count target.
pub const LEAN_KERNELS_ENV: &str = "GPUSHARE_LEAN_KERNELS";
/// `on` or `off`: whether a process measures the time for which it has work on the GPU.
pub const BUSY_TIME_ENV: &str = "GPUSHARE_BUSY_TIME";
/// The socket on which it reports that, and learns whether it may burst.
pub const ACTIVITY_SOCKET_ENV: &str = "GPUSHARE_ACTIVITY_SOCKET";
/// `on` or `off`. It is set only when the share sets `computeBurst`.
pub const COMPUTE_BURST_ENV: &str = "GPUSHARE_COMPUTE_BURST";
/// The limit of a process that bursts, where that would not be safe in [`COMPUTE_LIMIT_ENV`].
pub const BURST_LIMIT_ENV: &str = "GPUSHARE_BURST_LIMIT_PERCENT";

/// In a share container: the folder with the MPS daemon's `control` socket.
pub const MPS_MOUNT: &str = "/run/gpushare/mps";
/// In a share container: the folder with the socket to which that `control` is a symbolic link.
pub const MPS_SOCKETS_MOUNT: &str = "/run/gpushare/mps-sockets";
/// In a share container: the preload library, the CUDA hook and shim, and the Python package.
pub const SPAWN_SAFE_MOUNT: &str = "/run/gpushare/spawn-safe";
pub const PRELOAD_LIBRARY: &str = "/run/gpushare/spawn-safe/libgpushare_preload.so";
pub const CUDA_HOOK_LIBRARY: &str = "/run/gpushare/spawn-safe/libgpushare_cuda_hook.so";
/// In the sidecar: the folder with the node's socket.
pub const NODE_MOUNT: &str = "/run/gpushare/node";

/// What `kubectl drain` needs on a GPU node. A share pod's `/dev/shm` is an `emptyDir`.
pub const DRAIN_FLAGS: &str = "--ignore-daemonsets --delete-emptydir-data";

/// The value of [`MEMORY_LIMIT_ENV`]. It has one entry, by ordinal: one bad entry makes CUDA ignore them all.
pub fn memory_limit(mib: u64) -> String {
    format!("0={mib}M")
}
