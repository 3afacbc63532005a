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
    /// The processes whose memory will soon be free: those that we killed, dead ones whose descriptors the keeper
    /// holds, and those of workloads that were deleted by force.
    pub releasing: &'a BTreeSet<u32>,
}

impl<'a> Snapshot<'a> {
    pub fn shares(&self) -> impl Iterator<Item = &'a Container<'a>> + use<'a> {
        self.containers.iter().filter(|container| container.limit_mib().is_some())
    }

    pub fn has_context(&self, pid: u32) -> bool {
        self.sample.processes.iter().any(|process| process.pid == pid)
    }
}
