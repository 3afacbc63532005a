//! Keeps each container within its share by killing processes, and stops a container that overruns again and again.
//!
//! MPS limits each process separately, and a process can remove its own limit. So the total of a container can only be
//! enforced afterwards, from NVML's figures, and each overrun may cost a neighbour an allocation.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{
    frontend::GpuEvent,
    safe_kill::KillContext,
    snapshot::Snapshot,
    usage::{Container, all_shares_fit},
};
use crate::allocation::AllocationId;

/// A container is stopped once it has overrun this often, over at least [`STOP_AFTER`]. The time spares a program that
/// starts too many workers once, and goes on with those that are left.
const STOP_COUNT: u32 = 3;
const STOP_AFTER: Duration = Duration::from_secs(8);
/// Overruns are forgotten after this long without one.
const FORGET_AFTER: Duration = Duration::from_secs(60);
/// For this long after a stop, the first overrun stops it again. It is more than the kubelet's longest back-off.
const FORGET_STOP_AFTER: Duration = Duration::from_secs(600);

struct Overruns {
    first: Instant,
    last: Instant,
    count: u32,
    was_stopped: bool,
}

#[derive(Default)]
pub struct MemoryCap {
    overruns: BTreeMap<AllocationId, Overruns>,
}

impl MemoryCap {
    /// Returns an event for each thing that it found or did.
    pub async fn enforce(&mut self, seen: &Snapshot<'_>, context: &mut KillContext<'_>) -> Vec<GpuEvent> {
        self.overruns
            .retain(|_, past| seen.now - past.last < if past.was_stopped { FORGET_STOP_AFTER } else { FORGET_AFTER });
        let (mut events, mut offenders) = (Vec::new(), Vec::new());
        for container in seen.shares() {
            if let Some(event) = self.bring_within_share(container, seen.now, context).await {
                events.push(event);
                offenders.push(container.id());
            }
        }
        let victims: Vec<_> = seen.shares().map(Container::id).filter(|id| !offenders.contains(id)).collect();
        if !offenders.is_empty() && !victims.is_empty() && !all_shares_fit(seen.containers, seen.sample.free_mib) {
            events.push(GpuEvent::MemoryTaken { victims, external_mib: None });
        }
        events
    }

    /// Counts an overrun, and returns whether the container is to be stopped for it.
    fn count(&mut self, container: AllocationId, now: Instant) -> bool {
        let past =
            self.overruns.entry(container).or_insert(Overruns { first: now, last: now, count: 0, was_stopped: false });
        (past.last, past.count) = (now, past.count + 1);
        past.was_stopped |= past.count >= STOP_COUNT && now - past.first >= STOP_AFTER;
        past.was_stopped
    }

    async fn bring_within_share(
        &mut self,
        container: &Container<'_>,
        now: Instant,
        context: &mut KillContext<'_>,
    ) -> Option<GpuEvent> {
        let (id, used_mib, limit_mib) = (container.id(), container.used_mib(), container.limit_mib()?);
        let victims = container.processes_to_kill();
        let mut killed = 0;
        for victim in &victims {
            killed += u64::from(context.kill_safely(victim).await);
        }
        if killed == 0 {
            let killed = context.killer.kill_containers(&[container.container_to_kill()?.clone()].into());
            return killed.then_some(GpuEvent::ContainerKilled { container: id, used_mib, limit_mib });
        }
        if !self.count(id.clone(), now) {
            let processes = container.processes.len();
            return Some(GpuEvent::ProcessesKilled { container: id, used_mib, limit_mib, killed, processes });
        }
        for other in container.processes.iter().filter(|other| victims.iter().all(|v| v.process != other.process)) {
            context.kill_safely(other).await;
        }
        context.killer.kill_containers(&[victims[0].owner.clone()].into());
        Some(GpuEvent::ContainerStopped { container: id, used_mib, limit_mib })
    }
}
