//! Sorts the processes that NVML lists: those that run in a container, and those whose memory will soon be free.

use std::collections::BTreeSet;

use super::{
    backends::Backends,
    clients::ClientTracker,
    fault::KeeperResult,
    frontend::Frontend,
    killer::Killer,
    orphans::{KeptBy, OrphanTracker},
    usage::{OrphanedMemory, OwnedProcess},
};
use crate::{allocation::Owner, nvml::GpuSample};

pub struct Listed<'a> {
    pub sample: &'a GpuSample,
    pub keeper: &'a KeeperResult,
    pub backends: &'a Backends,
    pub frontend: &'a dyn Frontend,
    pub killer: &'a Killer,
}

pub struct Sorted {
    pub living: Vec<OwnedProcess>,
    pub orphans: Vec<OrphanedMemory>,
    /// See [`super::snapshot::Snapshot::releasing`].
    pub releasing: BTreeSet<u32>,
    /// See [`super::snapshot::Snapshot::leaving_clients`].
    pub leaving_clients: usize,
}

impl Listed<'_> {
    pub fn sort(&self, tracker: &mut OrphanTracker, clients: &ClientTracker) -> Sorted {
        let (all, living) = (&self.sample.processes, self.living());
        let kept_by = |pid, owner: Option<&Owner>| self.kept_by(pid, owner);
        let left = tracker.update(all, &living, |pid| clients.owner_of(pid), kept_by, self.backends.now());

        let mut releasing = left.being_freed;
        releasing.extend(living.iter().filter(|owned| self.was_deleted(&owned.owner)).map(|owned| owned.process.pid));
        let is_leaving = |pid| releasing.contains(&pid) && !self.is_draining(pid) && self.backends.is_alive(pid);
        let leaving_clients = all.iter().filter(|process| process.through_mps && is_leaving(process.pid)).count();
        Sorted { living, orphans: left.orphans, releasing, leaving_clients }
    }

    /// NVML lists a draining client under its old PID, which an unrelated process may have by now.
    fn living(&self) -> Vec<OwnedProcess> {
        let candidates =
            self.sample.processes.iter().filter(|p| !self.is_draining(p.pid) && !self.killer.is_dying(p.pid));
        let owner = |pid| self.backends.processes.open(pid).ok()?.owner();
        candidates.filter_map(|p| Some(OwnedProcess { process: p.clone(), owner: owner(p.pid)? })).collect()
    }

    fn kept_by(&self, pid: u32, owner: Option<&Owner>) -> Option<KeptBy> {
        let is_dead = !self.backends.is_alive(pid);
        // The keeper moves a client from `held` to `draining` a moment after its death.
        if self.is_draining(pid) || (is_dead && self.keeper.as_ref().is_ok_and(|status| status.held.contains(&pid))) {
            return Some(KeptBy::Hold);
        }
        let is_ending = if is_dead {
            // A keeper that does not answer may hold it. Children that keep its memory are killed with their workload.
            owner.is_some_and(|owner| self.keeper.is_err() || self.was_deleted(owner))
        } else {
            self.killer.is_dying(pid) || self.backends.is_exiting(pid)
        };
        is_ending.then_some(KeptBy::Exit)
    }

    fn is_draining(&self, pid: u32) -> bool {
        self.keeper.as_ref().is_ok_and(|status| status.draining.contains(&pid))
    }

    fn was_deleted(&self, owner: &Owner) -> bool {
        !self.frontend.is_active(&owner.workload)
    }
}
