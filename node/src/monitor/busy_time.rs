//! Turns what processes report on the activity socket into each container's figures, and finds the containers whose
//! burst does not work as they asked. Nothing here does I/O.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    time::{Duration, Instant},
};

use super::{
    clients::ClientTracker,
    frontend::{ContainerUsage, GpuEvent},
    snapshot::Snapshot,
    usage::container_of,
};
use crate::{
    activity::{Report, protocol::SLOT},
    allocation::{AllocationId, Owner},
};

/// A process that has the library connects as it starts CUDA, and within a second of a restart of ours. It also
/// disconnects a moment before it has left the GPU.
const GRACE: Duration = Duration::from_secs(3);
/// The time over which `busy_percent` is the mean.
const RECENT: Duration = Duration::from_secs(10);

/// The processes that a burst could slow down. One that is in no container and outside MPS only takes turns with it,
/// which a limit would not change.
pub fn processes_on_gpu(seen: &Snapshot, clients: &ClientTracker) -> BTreeMap<u32, Option<Owner>> {
    let mps_clients = seen.sample.processes.iter().filter(|process| process.through_mps).map(|p| (p.pid, None));
    let starting = clients.unseen().iter().map(|client| (client.pid, Some(client.owner.clone())));
    let owned = seen.containers.iter().flat_map(|container| &container.processes);
    let all = mps_clients.chain(starting).chain(owned.map(|each| (each.process.pid, Some(each.owner.clone()))));
    all.filter(|(pid, _)| !seen.releasing.contains(pid)).collect()
}

#[derive(Default)]
struct Figures {
    busy: Duration,
    history: VecDeque<(Instant, Duration)>,
    unconfined_launches: u64,
    unmeasured: Streak,
    without_burst: Streak,
    told_of_no_burst: bool,
}

/// For how long something has held of one of a container's processes, by PID.
#[derive(Default)]
struct Streak(BTreeMap<u32, Instant>);

impl Streak {
    fn outlasts_grace(&mut self, pids: impl Iterator<Item = u32>, now: Instant) -> bool {
        self.0 = pids.map(|pid| (pid, self.0.get(&pid).copied().unwrap_or(now))).collect();
        self.0.values().any(|since| now - *since >= GRACE)
    }
}

impl Figures {
    fn recent_percent(&mut self, now: Instant) -> u32 {
        self.history.push_back((now, self.busy));
        while self.history.get(1).is_some_and(|(at, _)| now - *at >= RECENT) {
            self.history.pop_front();
        }
        let (since, before) = self.history[0];
        (100.0 * (self.busy - before).div_duration_f64((now - since).max(Duration::from_secs(1)))).min(100.0).round()
            as u32
    }
}

#[derive(Default)]
pub struct BusyTime(BTreeMap<AllocationId, Figures>);

impl BusyTime {
    /// Fills in its fields of `usage`.
    pub fn update(
        &mut self,
        seen: &Snapshot,
        report: &Report,
        usage: &mut BTreeMap<AllocationId, ContainerUsage>,
    ) -> Vec<GpuEvent> {
        let mut events = Vec::new();
        self.0.retain(|id, _| usage.contains_key(id));
        for (owner, increase) in &report.increases {
            let Some(container) = container_of(seen.containers, owner) else { continue };
            let figures = self.0.entry(container.id()).or_default();
            figures.busy += SLOT.saturating_mul(increase.busy_slots.try_into().unwrap_or(u32::MAX));
            if figures.unconfined_launches == 0 && increase.unconfined_launches > 0 {
                events.push(GpuEvent::WorkUnconfined { container: container.id() });
            }
            figures.unconfined_launches = figures.unconfined_launches.saturating_add(increase.unconfined_launches);
        }
        for container in seen.containers.iter().filter(|container| container.limit_mib().is_some()) {
            let figures = self.0.entry(container.id()).or_default();
            let pids = || container.processes.iter().map(|owned| owned.process.pid);
            let unmeasured = pids().filter(|pid| !report.processes.contains_key(pid));
            let is_measured = !figures.unmeasured.outlasts_grace(unmeasured, seen.now);
            let capped = pids().filter(|pid| container.allocation.burst && report.processes.get(pid) != Some(&true));
            let cannot_burst = figures.without_burst.outlasts_grace(capped, seen.now);
            if cannot_burst && !mem::replace(&mut figures.told_of_no_burst, true) {
                events.push(GpuEvent::CannotBurst { container: container.id() });
            }
            let (percent, usage) = (figures.recent_percent(seen.now), usage.entry(container.id()).or_default());
            (usage.busy, usage.busy_percent) = is_measured.then_some((figures.busy, percent)).unzip();
            (usage.unconfined_launches, usage.cannot_burst) = (figures.unconfined_launches, cannot_burst);
        }
        events
    }
}
