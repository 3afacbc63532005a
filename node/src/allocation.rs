//! What a front end tells this crate: which containers have a GPU or a share of one, and which container each process
//! is in.
//!
//! A *workload* is a group of containers that is created and deleted together. In Kubernetes it is a pod.

use gpushare_api::gpu::Mode;

/// Names a container. It stays the same when the container restarts.
#[derive(Clone, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct AllocationId {
    /// The workload's unique ID, such as a pod's UID.
    pub workload: String,
    /// The container's name within its workload.
    pub container: String,
}

/// One container's allocation on one GPU.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allocation {
    pub id: AllocationId,
    /// The runtime's ID of the container's latest run, once it is known.
    pub container_id: Option<String>,
    /// The size of its share, or `None` if it has the whole GPU.
    pub memory_gib: Option<u32>,
    /// The number of its pipe directory, which no other workload on the GPU has.
    pub pipe_dir: u32,
    /// It has the same share as another container of its workload, at another time, and it is that one's turn now. So it
    /// has its limit if it runs, but nothing is kept free for it.
    pub standby: bool,
    /// `memory_gib` is only a limit, and no memory is kept free for it.
    pub unbooked: bool,
    /// The same for a workload and its replacements, until their definition changes.
    pub template: String,
    /// A workload from its template is known to have faulted a GPU, perhaps on another machine.
    pub quarantined: bool,
    /// The container starts again after it has been killed, and loses no finished work by it.
    pub restarts: bool,
    /// Its compute limit is to hold only while a neighbour is busy.
    pub burst: bool,
}

impl Allocation {
    pub fn mode(&self) -> Mode {
        if self.memory_gib.is_some() { Mode::Shared } else { Mode::Whole }
    }
}

/// The run of a container that a process belongs to.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Owner {
    /// As in [`AllocationId::workload`].
    pub workload: String,
    /// As in [`Allocation::container_id`].
    pub container_id: String,
    /// As in [`AllocationId::container`], if the process itself shows it.
    pub container: Option<String>,
}
