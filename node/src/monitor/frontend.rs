//! What a monitor reads from its front end, and the status and events that it sends back.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use gpushare_api::gpu::{Health, MpsState};

use crate::{
    allocation::{Allocation, AllocationId},
    gpu::GpuInfo,
};

/// The program that allocates one GPU and reports on it, such as the device plugin. No method may block.
pub trait Frontend: Send + Sync {
    /// Called at the start of each poll. The events of a poll name only allocations that this call returned.
    fn allocations(&mut self) -> Vec<Allocation>;
    /// Whether some other program hands out this GPU. The monitor then leaves it alone once it has no allocations.
    fn is_managed_elsewhere(&self) -> bool;
    /// False once the workload has finished or was deleted, even if some of its processes still run.
    fn is_active(&self, workload: &str) -> bool;
    /// Called after each poll, whether or not the status has changed.
    fn publish(&mut self, status: &GpuStatus);
    fn record(&mut self, gpu: &GpuInfo, event: GpuEvent);
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuStatus {
    pub info: GpuInfo,
    pub health: Health,
    /// Why it is not healthy.
    pub message: Option<String>,
    /// CUDA is known to fail on it. An unhealthy GPU for which this is false may still work: MPS only failed to answer.
    pub broken: bool,
    /// The health check has passed at least once since the monitor started.
    pub has_passed_check: bool,
    /// The first health check has finished, either way, or none is needed.
    pub first_check_done: bool,
    pub mps: MpsState,
    /// `None` until the keeper has been asked.
    pub kill_protection: Option<KillProtection>,
    pub used_mib: u64,
    /// Some of that is of processes that are going away, and may be in no container's `usage`.
    pub is_releasing: bool,
    pub utilization_percent: Option<u32>,
    /// Counts the faults that broke a container, and the hardware failures.
    pub faults: u64,
    /// The number of those in the last hour.
    pub recent_faults: u32,
    pub last_fault: Option<SystemTime>,
    /// The memory that belongs to no allocation, rounded down.
    pub external_mib: u64,
    pub quarantine: QuarantineStatus,
    pub usage: BTreeMap<AllocationId, ContainerUsage>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct QuarantineStatus {
    /// Faults have repeated, and their cause is not known yet.
    pub is_searching: bool,
    /// The containers that are on an extra MPS daemon.
    pub apart: BTreeSet<AllocationId>,
    /// The containers of a workload that was shown to fault the GPU, or that replaces such a one.
    pub causes: BTreeSet<AllocationId>,
    /// The templates of the workloads that were shown to fault the GPU.
    pub templates: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ContainerUsage {
    pub used_mib: u64,
    pub peak_mib: u64,
    /// The container's processes that have a CUDA context.
    pub processes: u32,
    /// Those of them that should be MPS clients and are not.
    pub outside_mps: u32,
    /// Counts the processes that were killed for taking the container over its share.
    pub kills: u64,
    /// For how long any of its processes had work on the GPU. `None` while one of them does not report that.
    pub busy: Option<Duration>,
    /// The same, as a part of the last ten seconds.
    pub busy_percent: Option<u32>,
    /// It is to burst, and one of its processes has a plain cap instead.
    pub cannot_burst: bool,
    /// Counts the launches that had every SM although a neighbour was busy.
    pub unconfined_launches: u64,
}

/// Whether the other clients of an MPS server survive when one of them is killed.
#[derive(Clone, Debug, PartialEq)]
pub enum KillProtection {
    /// The keeper holds a dead client's GPU descriptors for this long.
    Holding {
        seconds: u64,
    },
    TurnedOff,
    NoKeeper(String),
    CannotCopyDescriptors(String),
    /// A client has had a context for some seconds, and the keeper does not hold its descriptors.
    ClientNotHeld,
}

#[derive(Clone, Debug, PartialEq)]
pub enum GpuEvent {
    /// A share container has a new CUDA process that is not an MPS client.
    ProcessOutsideMps { container: AllocationId },
    /// A container was over its share, so `killed` of its `processes` were killed.
    ProcessesKilled { container: AllocationId, used_mib: u64, limit_mib: u64, killed: u64, processes: usize },
    /// Memory left behind by dead processes kept a container over its share, so all of it was killed.
    ContainerKilled { container: AllocationId, used_mib: u64, limit_mib: u64 },
    /// A container kept going over its share, so all of it was killed.
    ContainerStopped { container: AllocationId, used_mib: u64, limit_mib: u64 },
    /// These containers could not all have filled their shares: a neighbour was over its own, or `external_mib` belong
    /// to no allocation.
    MemoryTaken { victims: Vec<AllocationId>, external_mib: Option<u64> },
    /// A container had this many contexts, and its newest processes were killed to keep one for each other container.
    TooManyContexts { container: AllocationId, contexts: usize },
    /// A process has a `libcuda` that is newer than the driver. It runs outside MPS, or it hung MPS and was `killed`.
    NewerLibcuda { container: AllocationId, version: String, killed: bool },
    /// A container is to burst, and one of its processes has a plain cap instead.
    CannotBurst { container: AllocationId },
    /// For the first time, a container that bursts has launched work that could not be kept to its compute limit.
    WorkUnconfined { container: AllocationId },
    /// The folders that a container has mounted were deleted on the machine, so it was killed.
    MountsDeleted { container: AllocationId },
    /// As `Fault`, on an extra daemon.
    FaultApart { cause: String, affected: Vec<AllocationId> },
    /// The GPU has faulted again beside these containers. `separated`: they restart on extra daemons.
    FaultsRepeated { suspects: Vec<AllocationId>, separated: bool },
    /// These containers' workload was shown to fault the GPU, or is a replacement of such a one. It stays apart.
    Quarantined { containers: Vec<AllocationId>, is_replacement: bool },
    /// The container's workload is no longer a suspect, and was killed to restart on the shared daemon.
    Rejoining { container: AllocationId },
    /// MPS broke these containers' CUDA processes, and the containers are being killed.
    Fault { cause: String, affected: Vec<AllocationId> },
    /// The GPU is out of service because of its hardware or its set-up.
    Failed { reason: String },
    /// The GPU is healthy again after a `Fault` or `Failed`.
    Recovered,
}
