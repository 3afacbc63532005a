//! The `reason` of every condition, event and waiting pod that gpushare writes.
//!
//! The fields themselves stay strings, so that a program can read a reason that a later release has added. A variant's
//! name is its text, and users match on that: add variants, but never rename one.

use strum::{Display, EnumString, IntoStaticStr};

/// Of a GpuNode's condition `Ready`. It is true only with `Serving`.
#[derive(Clone, Copy, Debug, Display, EnumString, Eq, IntoStaticStr, PartialEq)]
pub enum NodeReadyReason {
    Serving,
    /// The first health checks are running.
    Starting,
    /// The device plugin is stopping or being replaced.
    Stopping,
    /// Another device plugin hands out the node's GPUs.
    OtherPlugin,
    DriverMissing,
    /// The container runtime could not give a container the driver or its GPU.
    CannotInjectDriver,
    NoHealthyGpu,
    /// The kubelet has not accepted the device plugin yet.
    NotRegistered,
    /// Written by the operator: the device plugin does not run or does not answer.
    PluginGone,
}

/// Of a GpuNode's condition `KillProtection`. It is true only with `Holding`.
#[derive(Clone, Copy, Debug, Display, EnumString, Eq, IntoStaticStr, PartialEq)]
pub enum KillProtectionReason {
    /// The keeper holds a dead client's GPU descriptors open until its kernels have finished.
    Holding,
    TurnedOff,
    NoKeeper,
    CannotCopyDescriptors,
    /// A client has had a context for some seconds, and the keeper does not hold its descriptors.
    ClientNotHeld,
}

/// Of a GpuNode's condition `Sharing`. It is false only with `DriverTooOld`.
#[derive(Clone, Copy, Debug, Display, EnumString, Eq, IntoStaticStr, PartialEq)]
pub enum SharingReason {
    Supported,
    UntestedDriver,
    /// NVIDIA's libraries are known to fail on a GPU of this kind when it is shared.
    KnownFaults,
    /// Only whole GPUs are offered.
    DriverTooOld,
}

/// Of a GpuNode's condition `KeeperUpToDate`. It is true only with `UpToDate`.
#[derive(Clone, Copy, Debug, Display, EnumString, Eq, IntoStaticStr, PartialEq)]
pub enum KeeperReason {
    UpToDate,
    Replacing,
    /// The keeper is outdated, and is replaced once the node has no share pods.
    WaitingForPods,
    /// The keeper is outdated, and waits for its node's new device plugin or for other nodes' new keepers.
    WaitingForRollout,
}

/// Of a GpuShare's condition `Ready`. It is true only with `NoPods` and `PodsRunning`.
#[derive(Clone, Copy, Debug, Display, EnumString, Eq, IntoStaticStr, PartialEq)]
pub enum ShareReadyReason {
    NoPods,
    PodsRunning,
    /// No node offers a GPU for sharing.
    NoGpus,
    /// No GPU is of the share's `gpuModels`.
    NoSuchModel,
    /// No GPU has as much memory as the share asks for.
    TooLarge,
    PodsWaiting,
    GpuUnhealthy,
    /// A pod's node has lost its device plugin, so the health of its GPU is unknown.
    PluginGone,
    /// A pod has a CUDA process that bypasses MPS.
    OutsideMps,
    UnsafeComputeLimit,
    /// Every GPU that is large enough is cordoned.
    GpusCordoned,
    /// Every GPU that is large enough and not cordoned is reserved for another namespace.
    GpusReserved,
    /// This and the next two are the [`WorkloadReason`] of the first blocked workload.
    PodsRefused,
    RolloutStuck,
    QuotaExceeded,
}

/// Of an entry in a GpuShare's `status.blockedWorkloads`, which are listed in this order.
#[derive(Clone, Copy, Debug, Display, EnumString, Eq, IntoStaticStr, Ord, PartialEq, PartialOrd)]
pub enum WorkloadReason {
    /// The API server refuses the workload's pods, for any cause but a full quota.
    PodsRefused,
    /// A rolling update's new pod needs the room, on the GPUs or in a quota, that the old ones keep until it is ready.
    RolloutStuck,
    QuotaExceeded,
    /// What refused the pods has changed, and the controller has not tried again yet.
    AwaitingRetry,
}

/// Of an entry in a GpuShare's `status.waiting`, where neither the scheduler nor the kubelet has given one.
#[derive(Clone, Copy, Debug, Display, EnumString, Eq, IntoStaticStr, PartialEq)]
pub enum WaitingReason {
    /// The pod has no node yet.
    Pending,
    /// The pod has a node, and its containers have not started.
    Starting,
    GpuUnhealthy,
    /// The pod runs, but its node's device plugin has not reported its GPU.
    NotReported,
    /// The pod bypassed the scheduler, and got a GPU that is cordoned or kept for others.
    GpuNotAllowed,
}

/// Of a mistake in a manifest, as `doctor` reports it.
#[derive(Clone, Copy, Debug, Display, EnumString, Eq, IntoStaticStr, PartialEq)]
pub enum MistakeReason {
    /// The share's label is not on the pod, or is misspelt.
    LabelMisplaced,
    ShareNotFound,
    /// The resource is spelt like one of gpushare's, and is none of them.
    UnknownResource,
    ResourceNotOffered,
    /// `CUDA_VISIBLE_DEVICES` leaves out a share's GPU.
    GpuHidden,
    MemoryTooSmall,
    MemoryPerProcessTooSmall,
    QuotaKeyIgnored,
    /// A quota of GiB is written as bytes.
    QuotaNotGib,
}

/// Of an event on a pod or a GpuNode.
#[derive(Clone, Copy, Debug, Display, EnumString, Eq, IntoStaticStr, Ord, PartialEq, PartialOrd)]
pub enum EventReason {
    /// The GPU's MPS server broke, and with it the CUDA processes on that GPU.
    GpuFault,
    /// The hardware or its set-up is at fault.
    GpuFailed,
    GpuRecovered,
    /// The pod was evicted because its GPU stayed failed or is being drained.
    GpuEvicted,
    /// The pod's GPU stays failed or is being drained, and the pod is not evicted.
    GpuEvictionSkipped,
    /// The pod may not start on its GPU, which is cordoned or kept for others.
    GpuUnavailable,
    /// A process was killed for taking its container past its share.
    GpuMemoryExceeded,
    /// A neighbour over its share, or a process outside every pod, has taken memory that belongs to the pod's share.
    GpuMemoryTaken,
    /// A process was killed so that another container can have an MPS context.
    GpuContextsExceeded,
    GpuProcessOutsideMps,
    /// A process has a `libcuda` that is newer than the node's driver, and so cannot use MPS.
    GpuLibcudaTooNew,
    /// gpushare's folder on the node was emptied, so the container was killed to mount it again.
    GpuMountsDeleted,
    /// The GPU has faulted again, and the cause is being looked for.
    GpuFaultsRepeated,
    /// The pod has been shown to fault the GPU, or replaces one that has.
    GpuQuarantined,
    /// The pod is no longer a suspect, and was killed to restart on the shared MPS server.
    GpuRejoining,
    UnsafeComputeLimit,
    UntestedComputeLimit,
    /// The share sets `computeBurst`, and a process has a plain cap instead.
    ComputeBurstUnavailable,
    /// A pod that bursts has launched work that could not be kept to its compute limit.
    ComputeLimitExceeded,
    /// The pod was evicted to make room on a GPU for one of higher priority.
    Preempted,
}
