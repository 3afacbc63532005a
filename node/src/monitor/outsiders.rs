//! Deals with share containers' processes that cannot use MPS, or do not.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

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

/// On a loaded node, one query can be slow without any hang.
const SEARCH_AFTER: Duration = Duration::from_secs(1);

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

    /// Kills the processes that hang an MPS daemon with a newer `libcuda`: those that did not ask on the start socket.
    /// They have no context yet, so that harms no neighbour.
    ///
    /// `connected` are the clients that the keeper knows of. If it knows none and the daemon stays silent, every process
    /// of a share container is looked at, unless that container is known to run its newer `libcuda` outside MPS.
    pub fn kill_hanging(
        &self,
        seen: &Snapshot,
        connected: &[u32],
        silent_for: Duration,
        driver_version: &str,
        killer: &mut Killer,
    ) -> Vec<GpuEvent> {
        let looks_at_all = connected.is_empty() && silent_for >= SEARCH_AFTER;
        let identify = |process: &dyn Process| {
            let (pid, is_connected) = (process.pid(), connected.contains(&process.pid()));
            if seen.has_context(pid) || !(is_connected || looks_at_all) {
                return None;
            }
            let runs_outside = |c: &Container| c.outside_mps().any(|owned| self.has_newer_libcuda(owned.process.pid));
            let container =
                container_of(seen.containers, &process.owner()?).filter(|c| is_connected || !runs_outside(c))?;
            let version = newer_libcuda(process, driver_version)?;
            Some(GpuEvent::NewerLibcuda { container: container.id(), version, killed: true })
        };
        let mut events = Vec::new();
        for process in killer.find(|process| identify(process).is_some()) {
            events.extend(identify(&*process));
            killer.kill(process);
        }
        events
    }
}
