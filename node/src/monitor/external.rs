//! Works out how much of a GPU's memory belongs to no allocation: that of a display server, or of a program on the
//! machine itself. Nothing here does I/O.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{frontend::GpuEvent, snapshot::Snapshot, usage::Container};
use crate::gpu::{GpuInfo, SERVER_MIB, SERVERS_KEPT_BACK_MIB};

/// NVML's figures are not read at one instant, and a new container's process may be seen before its allocation. So
/// only memory that stays unexplained for this long counts.
const WINDOW: Duration = Duration::from_secs(3);
/// The result is rounded down to this, so that it seldom changes, and so that the health check and the driver's few MiB
/// for each process count as nothing.
const STEP_MIB: u64 = 256;

#[derive(Default)]
pub struct ExternalMemory {
    samples: VecDeque<(Instant, u64)>,
    /// It leaves less than the shares on the GPU add up to.
    squeezes_shares: bool,
}

impl ExternalMemory {
    /// Returns the MiB, and an event when they begin to cut into the shares on the GPU.
    pub fn update(&mut self, seen: &Snapshot, gpu: &GpuInfo) -> (u64, Option<GpuEvent>) {
        let external_mib = self.measure(seen);
        let (lost_gib, promised_gib) =
            (gpu.gib_lost_to(external_mib), seen.shares().map(Container::promised_gib).sum::<u32>());
        let squeezes_shares = lost_gib > 0 && promised_gib + lost_gib > gpu.shareable_gib() && promised_gib > 0;
        let is_new = !std::mem::replace(&mut self.squeezes_shares, squeezes_shares) && squeezes_shares;
        let victims = || seen.shares().map(Container::id).collect();
        (external_mib, is_new.then(|| GpuEvent::MemoryTaken { victims: victims(), external_mib: Some(external_mib) }))
    }

    fn measure(&mut self, seen: &Snapshot) -> u64 {
        let releasing = seen.sample.processes.iter().filter(|process| seen.releasing.contains(&process.pid));
        let servers = 1 + seen.daemon.extra_daemons.as_ref().map_or(0, |extra| extra.len() as u64);
        let explained = seen.containers.iter().map(Container::used_mib).sum::<u64>()
            + releasing.map(|process| process.used_mib).sum::<u64>()
            // A quarantine may need more servers than the memory that is kept back from shares has room for.
            + (servers * SERVER_MIB).min(SERVERS_KEPT_BACK_MIB);
        self.samples.push_back((seen.now, seen.sample.used_mib.saturating_sub(explained)));
        while self.samples.get(1).is_some_and(|(at, _)| seen.now - *at >= WINDOW) {
            self.samples.pop_front();
        }
        self.samples.iter().map(|(_, mib)| mib / STEP_MIB * STEP_MIB).min().unwrap_or(0)
    }
}
