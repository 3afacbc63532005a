//! Deals with share containers' processes that cannot use MPS, or do not.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    frontend::GpuEvent,
    killer::Killer,
    snapshot::Snapshot,
    usage::{Container, container_of},
};
use crate::{
    libcuda,
    pipe_dirs::PipeMount,
    process::{Process, ProcessTable},
};

/// The version of the process's `libcuda`, if it is one that hangs MPS.
pub fn newer_libcuda(process: &dyn Process, driver_version: &str) -> Option<String> {
    process.libcuda_version().filter(|version| libcuda::is_newer(version, driver_version))
}

#[derive(Default)]
pub struct Outsiders {
    /// The processes outside MPS that have been dealt with, and whether each has a newer `libcuda`.
    known: BTreeMap<u32, bool>,
}

impl Outsiders {
    pub fn has_newer_libcuda(&self, pid: u32) -> bool {
        self.known.get(&pid) == Some(&true)
    }

    /// Reports each new process outside MPS. If its pipe directory was deleted on the node, its container is killed.
    pub fn update(
        &mut self,
        seen: &Snapshot,
        driver_version: &str,
        table: &dyn ProcessTable,
        killer: &mut Killer,
    ) -> Vec<GpuEvent> {
        let (mut events, mut to_kill, before) = (Vec::new(), BTreeSet::new(), std::mem::take(&mut self.known));
        for (container, owned) in seen.shares().flat_map(|c| c.outside_mps().map(move |owned| (c.id(), owned))) {
            let pid = owned.process.pid;
            if let Some(is_newer) = before.get(&pid) {
                self.known.insert(pid, *is_newer);
                continue;
            }
            let Ok(process) = table.open(pid) else { continue };
            let version = newer_libcuda(&*process, driver_version);
            self.known.insert(pid, version.is_some());
            events.push(if process.pipe_mount() == Some(PipeMount::Deleted) {
                to_kill.insert(owned.owner.clone());
                GpuEvent::MountsDeleted { container }
            } else if let Some(version) = version {
                GpuEvent::NewerLibcuda { container, version, killed: false }
            } else {
                GpuEvent::ProcessOutsideMps { container }
            });
        }
        killer.kill_containers(&to_kill);
        events.dedup();
        events
    }
}

/// Kills the processes that hang an MPS daemon with a newer `libcuda`: those that did not ask on the start socket. They
/// have no context yet, so that harms no neighbour.
///
/// `connected` are the clients that the keeper knows of. If it knows none, every process of a share container is
/// looked at.
pub fn kill_hanging(seen: &Snapshot, connected: &[u32], driver_version: &str, killer: &mut Killer) -> Vec<GpuEvent> {
    let identify = |process: &dyn Process| {
        let pid = process.pid();
        if seen.has_context(pid) || !(connected.is_empty() || connected.contains(&pid)) {
            return None;
        }
        let container = container_of(seen.containers, &process.owner()?).map(Container::id)?;
        Some(GpuEvent::NewerLibcuda { container, version: newer_libcuda(process, driver_version)?, killed: true })
    };
    let mut events = Vec::new();
    for process in killer.find(|process| identify(process).is_some()) {
        events.extend(identify(&*process));
        killer.kill(process);
    }
    events
}
