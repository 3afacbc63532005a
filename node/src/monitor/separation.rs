//! Carries out what [`Quarantine`] decides: says which extra daemons to run, points each container's pipe directory at
//! its daemon, restarts cleared workloads one at a time, and stores the record.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use tracing::warn;

use super::{
    backends::Backends,
    frontend::{GpuEvent, QuarantineStatus},
    killer::Killer,
    quarantine::{Finding, Observation, Quarantine, QuarantineRecord, Workload},
    snapshot::Snapshot,
    usage::{Container, OwnedProcess, container_of},
};
use crate::{
    allocation::{Allocation, AllocationId},
    pipe_dirs::PipeMount,
    state_dir::{DaemonId, SHARED_DAEMON},
};

/// The longest that one workload's restart holds up the next one's. The kubelet waits 20 s before a third restart.
const REJOIN_TIMEOUT: Duration = Duration::from_secs(90);

pub struct Separation {
    quarantine: Quarantine,
    stored: QuarantineRecord,
    /// The containers that can only join the shared daemon, because they or the keeper are of release 0.1.
    immovable: BTreeSet<AllocationId>,
    /// The daemon that each container's next process joins. It is the shared one until its own is up.
    pointed: BTreeMap<AllocationId, DaemonId>,
    /// The extra daemons that are no longer assigned, and still have clients. `None` before the first look.
    retired: Option<BTreeSet<DaemonId>>,
    /// The workload that is restarting in order to rejoin the others, and since when.
    rejoining: Option<(String, Instant)>,
}

impl Separation {
    pub fn load(backends: &Backends) -> Self {
        let stored = Self::read(backends).unwrap_or_default();
        Self {
            quarantine: Quarantine::new(stored.clone(), backends.now()),
            stored,
            immovable: BTreeSet::new(),
            pointed: BTreeMap::new(),
            retired: None,
            rejoining: None,
        }
    }

    fn read(backends: &Backends) -> Option<QuarantineRecord> {
        serde_json::from_str(&backends.pipe_dirs.load_record().ok()?).ok()
    }

    /// For the keeper. `None` until it is known which of its present ones have clients.
    pub fn wanted_daemons(&self) -> Option<BTreeSet<DaemonId>> {
        Some(self.retired.as_ref()? | &self.quarantine.daemons())
    }

    pub fn pointed(&self, container: &Container) -> DaemonId {
        self.pointed.get(&container.allocation.id).copied().unwrap_or_else(|| self.assigned(container.allocation))
    }

    pub fn assigned(&self, allocation: &Allocation) -> DaemonId {
        if self.immovable.contains(&allocation.id) {
            SHARED_DAEMON
        } else {
            self.quarantine.daemon_of(&allocation.id.workload)
        }
    }

    pub fn end_search(&mut self) {
        self.quarantine.end_search();
    }

    /// No share is left, so the extra daemons are stopped. A cause's template is still remembered.
    pub fn on_held_whole(&mut self, now: Instant) -> QuarantineStatus {
        self.quarantine.end_search();
        self.quarantine.update(&Observation::default(), now);
        self.retired = Some(BTreeSet::new());
        QuarantineStatus { templates: self.quarantine.cause_templates().clone(), ..Default::default() }
    }

    /// `new_clients` are the processes that have just made their context.
    pub fn find_immovable(&mut self, seen: &Snapshot, new_clients: &[u32], backends: &Backends) {
        self.immovable.retain(|id| seen.shares().any(|container| container.allocation.id == *id));
        let keeper_is_old = seen.keeper.as_ref().is_ok_and(|status| status.extra_daemons.is_none());
        for container in seen.shares() {
            let new = container.mps_clients().map(|client| client.process.pid).find(|pid| new_clients.contains(pid));
            if keeper_is_old
                || new.and_then(|pid| backends.processes.open(pid).ok()?.pipe_mount()) == Some(PipeMount::ClientFolder)
            {
                self.immovable.insert(container.id());
            }
        }
    }

    /// `clients` has the daemon of each MPS client, and `faulted` the daemons with a new fatal error.
    pub fn update(
        &mut self,
        seen: &Snapshot,
        clients: &BTreeMap<u32, DaemonId>,
        faulted: BTreeSet<DaemonId>,
        spare_servers: usize,
        backends: &Backends,
    ) -> Vec<GpuEvent> {
        let mut workloads = BTreeMap::new();
        for Allocation { id, template, quarantined, .. } in seen.shares().map(|container| container.allocation) {
            let movable = !self.immovable.contains(id);
            let workload =
                Workload { id: id.workload.clone(), template: template.clone(), quarantined: *quarantined, movable };
            workloads.insert(&id.workload, workload);
        }
        let with_context = seen.shares().flat_map(Container::mps_clients);
        let in_use = with_context.filter_map(|client| clients.get(&client.process.pid).copied()).collect();
        let observation = Observation { workloads: workloads.into_values().collect(), faulted, in_use, spare_servers };
        let findings = self.quarantine.update(&observation, seen.now);

        let assigned = self.quarantine.daemons();
        let retired = clients.values().copied().filter(|daemon| *daemon != SHARED_DAEMON && !assigned.contains(daemon));
        if seen.keeper.is_ok() {
            self.retired = Some(retired.collect());
        }
        self.point_pipe_dirs(seen, backends);
        self.store(backends);

        let containers_of = |workloads: &[String]| {
            seen.shares().map(Container::id).filter(|id| workloads.contains(&id.workload)).collect()
        };
        let event = |finding| match finding {
            Finding::Suspects { workloads, separated } => {
                GpuEvent::FaultsRepeated { suspects: containers_of(&workloads), separated }
            }
            Finding::Cause { workload } => {
                GpuEvent::Quarantined { containers: containers_of(&[workload]), is_replacement: false }
            }
            Finding::Replacement { workload } => {
                GpuEvent::Quarantined { containers: containers_of(&[workload]), is_replacement: true }
            }
        };
        findings.into_iter().map(event).collect()
    }

    fn point_pipe_dirs(&mut self, seen: &Snapshot, backends: &Backends) {
        let before = std::mem::take(&mut self.pointed);
        for allocation in seen.shares().map(|container| container.allocation) {
            let assigned = self.assigned(allocation);
            let is_up =
                seen.daemon.extra_daemons.as_ref().and_then(|all| all.get(&assigned)).is_some_and(|daemon| daemon.up);
            let daemon = if is_up { assigned } else { SHARED_DAEMON };
            if let Err(error) = backends.pipe_dirs.point(allocation.pipe_dir, daemon)
                && before.get(&allocation.id) != Some(&daemon)
            {
                warn!(workload = allocation.id.workload, "linking a container to its MPS daemon: {error}");
            }
            self.pointed.insert(allocation.id.clone(), daemon);
        }
    }

    fn store(&mut self, backends: &Backends) {
        let record = self.quarantine.record();
        let has_changed = *record != self.stored;
        // The state folder may have been emptied, or the last write may have failed.
        let is_lost = || Self::read(backends).is_none_or(|stored| stored != *record);
        if has_changed || (record.has_findings() && is_lost()) {
            let text = serde_json::to_string(record).map_err(std::io::Error::from);
            if let Err(error) = text.and_then(|text| backends.pipe_dirs.store_record(&text))
                && has_changed
            {
                warn!("storing the quarantine's record: {error}");
            }
            self.stored = record.clone();
        }
    }

    /// Restarts the next workload that is still on a daemon that it no longer needs, once the last one is back. A
    /// container that would not start again is left to finish where it is.
    pub fn rejoin_next(
        &mut self,
        seen: &Snapshot,
        clients: &BTreeMap<u32, DaemonId>,
        backends: &Backends,
        killer: &mut Killer,
    ) -> Option<GpuEvent> {
        let is_retired =
            |pid: &u32| clients.get(pid).zip(self.retired.as_ref()).is_some_and(|(id, all)| all.contains(id));
        let is_pending = |(workload, since): &(String, Instant)| {
            let mut own = seen.shares().filter(|container| container.allocation.id.workload == *workload).peekable();
            let is_present = own.peek().is_some();
            let is_back = own.flat_map(Container::mps_clients).any(|client| !is_retired(&client.process.pid));
            is_present && !is_back && seen.now - *since < REJOIN_TIMEOUT
        };
        self.rejoining = self.rejoining.take().filter(is_pending);
        if self.rejoining.is_some() {
            return None;
        }
        let identify = |pid: &u32| {
            let owner = backends.processes.open(*pid).ok()?.owner()?;
            Some((container_of(seen.containers, &owner).filter(|container| container.allocation.restarts)?.id(), owner))
        };
        let left: BTreeMap<_, _> =
            clients.keys().filter(|pid| is_retired(pid) && !killer.is_dying(**pid)).filter_map(identify).collect();
        let container = left.keys().next()?.clone();
        killer.kill_containers(
            &left.into_iter().filter(|(id, _)| id.workload == container.workload).map(|(_, owner)| owner).collect(),
        );
        self.rejoining = Some((container.workload.clone(), seen.now));
        Some(GpuEvent::Rejoining { container })
    }

    pub fn status(&self, seen: &Snapshot, clients: &BTreeMap<u32, DaemonId>) -> QuarantineStatus {
        let is_apart = |container: &&Container| {
            let on_extra =
                |client: &OwnedProcess| clients.get(&client.process.pid).is_some_and(|id| *id != SHARED_DAEMON);
            self.pointed(container) != SHARED_DAEMON || container.mps_clients().any(on_extra)
        };
        let is_cause = |id: &AllocationId| self.quarantine.is_cause(&id.workload);
        QuarantineStatus {
            is_searching: self.quarantine.is_searching(),
            apart: seen.shares().filter(is_apart).map(Container::id).collect(),
            causes: seen.shares().map(Container::id).filter(is_cause).collect(),
            templates: self.quarantine.cause_templates().clone(),
        }
    }
}
