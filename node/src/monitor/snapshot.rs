//! What one poll has found out about a GPU, for the steps that follow.

use std::{collections::BTreeSet, time::Instant};

use super::{fault::KeeperResult, usage::Container};
use crate::{keeper::protocol::DaemonStatus, nvml::GpuSample};

pub struct Snapshot<'a> {
    pub now: Instant,
    pub sample: &'a GpuSample,
    pub keeper: &'a KeeperResult,
    /// The keeper's status, or an empty one if it did not answer.
    pub daemon: &'a DaemonStatus,
    pub containers: &'a [Container<'a>],
    /// The processes whose memory will soon be free: those that we killed, those that are exiting or have exited,
    /// and those of workloads that were deleted by force.
    pub releasing: &'a BTreeSet<u32>,
    /// How many of those still have an MPS context, because they have not exited yet.
    pub leaving_clients: usize,
}

impl<'a> Snapshot<'a> {
    /// The share containers, but for those on standby that have nothing on the GPU.
    pub fn shares(&self) -> impl Iterator<Item = &'a Container<'a>> + use<'a> {
        let is_present = |container: &Container| !container.allocation.standby || container.used_mib() > 0;
        self.containers.iter().filter(move |container| container.limit_mib().is_some() && is_present(container))
    }

    pub fn has_context(&self, pid: u32) -> bool {
        self.sample.processes.iter().any(|process| process.pid == pid)
    }
}
