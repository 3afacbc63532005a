//! Fault detection. Takes the keeper's status, a query of the MPS daemon and the containers' processes. Returns a
//! [`Diagnosis`]: whether MPS works, what broke it, and what must be killed. Nothing here does I/O.
//!
//! The keeper counts the faults that the daemon logs. Two state machines find the rest: [`server`] finds clients whose
//! server is gone, and [`outage`] finds processes that started while MPS was down.

mod outage;
mod server;

use std::{
    collections::BTreeSet,
    mem,
    time::{Duration, Instant},
};

use gpushare_api::gpu::MpsState;

pub use self::server::ServerQuery;
use self::{outage::OutageTracker, server::ServerState};
use super::{
    clients::{ClientTracker, UnseenClient},
    usage::Container,
};
use crate::{
    allocation::{AllocationId, Owner},
    keeper::protocol::{DAEMON_EXITED, DaemonStatus, FATAL_GPU_ERROR, SERVER_EXITED},
};

/// How often a daemon with containers is queried, to find a hang and the faults that its log does not show.
const QUERY_INTERVAL: Duration = Duration::from_secs(2);

/// The keeper's answer, or why there is none.
pub type KeeperResult = Result<DaemonStatus, String>;

#[derive(Debug, Default, PartialEq)]
pub struct Diagnosis {
    pub mps: MpsState,
    /// Why a new client could not connect.
    pub unavailable: Option<String>,
    /// What has just broken the existing clients.
    pub cause: Option<String>,
    /// CUDA is known to fail through MPS. It is false if MPS only failed to answer.
    pub broken: bool,
    /// The containers that had clients at this poll or the one before, since a broken client may have exited already.
    pub affected: BTreeSet<AllocationId>,
    pub pids_to_kill: BTreeSet<u32>,
    /// To kill even if their clients have exited: a container's main process can outlive its CUDA worker.
    pub containers_to_kill: BTreeSet<Owner>,
}

impl Diagnosis {
    /// A process can make its context and be broken between two polls. One that lives and is not the server's client
    /// yet has come to no harm.
    pub fn add_if_broken(&mut self, client: &UnseenClient, is_running: impl Fn(u32) -> bool) {
        if self.cause.is_some() && (self.pids_to_kill.contains(&client.pid) || !is_running(client.pid)) {
            self.affected.insert(client.container.clone());
            self.containers_to_kill.insert(client.owner.clone());
        }
    }

    /// A broken client that has begun to exit no longer shows its container.
    pub fn add_exiting(&mut self, clients: &ClientTracker, is_exiting: impl Fn(u32) -> bool) {
        for &pid in self.pids_to_kill.iter().filter(|pid| is_exiting(**pid)) {
            self.affected.extend(clients.container_of(pid).cloned());
            self.containers_to_kill.extend(clients.owner_of(pid).cloned());
        }
    }
}

#[derive(Default)]
pub struct FaultDetector {
    server: ServerState,
    outage: OutageTracker,
    last_query: Option<Instant>,
    has_containers: bool,
    /// The keeper's count of incidents at the last poll, if it answered.
    incidents: Option<u64>,
    /// The containers that had MPS clients at the last poll.
    with_clients: BTreeSet<AllocationId>,
    /// The owners of those clients.
    client_owners: BTreeSet<Owner>,
}

impl FaultDetector {
    /// Whether some clients may have lost their server, and it is too early to tell.
    pub fn has_suspects(&self) -> bool {
        matches!(self.server, ServerState::Suspecting { .. })
    }

    /// Whether the MPS daemon should be queried in this poll. Each query starts NVIDIA's control program three times.
    pub fn needs_query(&self, keeper: &KeeperResult, now: Instant) -> bool {
        let is_due = self.has_containers && self.last_query.is_none_or(|last| now - last >= QUERY_INTERVAL);
        let keeper_is_quiet = keeper.as_ref().is_ok_and(|status| status.up && !self.has_new_incident(status));
        is_due || self.has_suspects() || !keeper_is_quiet
    }

    fn has_new_incident(&self, status: &DaemonStatus) -> bool {
        self.incidents.is_some_and(|known| known < status.incidents)
    }

    pub fn diagnose(
        &mut self,
        containers: &[Container],
        keeper: &KeeperResult,
        query: ServerQuery,
        now: Instant,
    ) -> Diagnosis {
        self.has_containers = !containers.is_empty();
        let clients = || containers.iter().flat_map(Container::mps_clients);
        let with_clients = containers.iter().filter(|container| container.mps_clients().next().is_some());
        let had_clients = mem::replace(&mut self.with_clients, with_clients.map(Container::id).collect());
        let earlier_owners = mem::replace(&mut self.client_owners, clients().map(|c| c.owner.clone()).collect());
        let new_incident = keeper.as_ref().ok().filter(|status| self.has_new_incident(status));
        let logged = new_incident.and_then(|status| status.incident.clone());
        self.incidents = keeper.as_ref().ok().map(|status| status.incidents);
        if !matches!(query, ServerQuery::Skipped) {
            self.last_query = Some(now);
        }
        let pids_to_kill;
        (self.server, pids_to_kill) =
            mem::take(&mut self.server).next(&query, &clients().map(|client| client.process.pid).collect(), now);

        let in_fault = matches!(&query, ServerQuery::Answered(Some(server)) if server.in_fault);
        let no_daemon = matches!(query, ServerQuery::NoDaemon);
        let unavailable = why_unavailable(keeper, query);
        // These causes break every client, so every container that had one is killed.
        let breaks_all = if in_fault {
            Some(FATAL_GPU_ERROR.into())
        } else {
            logged.or((no_daemon && !earlier_owners.is_empty()).then(|| DAEMON_EXITED.into()))
        };
        let mut containers_to_kill = if breaks_all.is_some() { earlier_owners } else { BTreeSet::new() };
        let lost_server = !pids_to_kill.is_empty() || (unavailable.is_some() && self.has_suspects());
        let cause = breaks_all.or(lost_server.then(|| SERVER_EXITED.into()));
        let broken = no_daemon || cause.is_some();
        containers_to_kill.extend(self.outage.update(containers, unavailable.is_none(), broken, now));

        let mps = match unavailable {
            Some(_) => MpsState::Down,
            None if in_fault => MpsState::Fault,
            None => MpsState::Active,
        };
        let affected = &had_clients | &self.with_clients;
        Diagnosis { mps, unavailable, cause, broken, affected, pids_to_kill, containers_to_kill }
    }
}

fn why_unavailable(keeper: &KeeperResult, query: ServerQuery) -> Option<String> {
    match (keeper, query) {
        (Err(why), _) => Some(why.clone()),
        (Ok(DaemonStatus { up: false, failure, .. }), _) => {
            Some(failure.clone().unwrap_or_else(|| "the MPS daemon is starting".into()))
        }
        (_, ServerQuery::Failed(why)) => Some(why),
        (_, ServerQuery::NoDaemon) => Some("the MPS daemon is not running".into()),
        (_, ServerQuery::Skipped | ServerQuery::Answered(_)) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{allocation, owner},
        monitor::usage::{OwnedProcess, by_container},
        mps::MpsServer,
        nvml::GpuProcess,
    };

    fn process(pid: u32, workload: &str, through_mps: bool) -> OwnedProcess {
        OwnedProcess { process: GpuProcess { pid, used_mib: 600, through_mps }, owner: owner(workload) }
    }

    /// A function that polls once, at `second`, a GPU with the workload `a`, whose process 1 is `present` or not.
    fn poller() -> impl FnMut(u64, bool, Result<u64, &str>, ServerQuery) -> Diagnosis {
        let (mut detector, start) = (FaultDetector::default(), Instant::now());
        move |second, present, incidents, query| {
            let allocations = [allocation("a", Some(4))];
            let processes = Vec::from_iter(present.then(|| process(1, "a", true)));
            let status =
                |incidents| DaemonStatus { up: true, incidents, incident: Some("logged".into()), ..Default::default() };
            let keeper = incidents.map(status).map_err(String::from);
            let now = start + Duration::from_secs(second);
            detector.diagnose(&by_container(&allocations, &processes, &[]), &keeper, query, now)
        }
    }

    fn server(in_fault: bool, clients: &[u32]) -> ServerQuery {
        ServerQuery::Answered(Some(MpsServer { pid: 9, in_fault, clients: clients.into() }))
    }

    #[test]
    fn all_clients_of_a_faulted_server_are_killed_at_once() {
        let found = poller()(0, true, Ok(0), server(true, &[1, 2]));
        assert_eq!((found.mps, found.pids_to_kill), (MpsState::Fault, [1, 2].into()));
    }

    #[test]
    fn a_fault_whose_clients_exited_by_themselves_is_still_reported() {
        let mut poll = poller();
        assert_eq!(poll(0, true, Ok(3), server(false, &[1])).cause, None);
        let found = poll(1, false, Ok(4), server(false, &[]));
        assert_eq!((found.cause.as_deref(), found.affected.len(), found.pids_to_kill.len()), (Some("logged"), 1, 0));
        assert_eq!(found.containers_to_kill.first().unwrap().container_id, "c");
    }

    #[test]
    fn a_process_that_disconnects_from_a_living_server_is_left_alone() {
        let mut poll = poller();
        poll(0, true, Ok(0), server(false, &[1]));
        for second in 1..5 {
            let found = poll(second, true, Ok(0), server(false, &[]));
            assert_eq!((found.broken, found.pids_to_kill.len(), found.containers_to_kill.len()), (false, 0, 0));
        }
    }

    #[test]
    fn a_client_that_stays_unknown_is_killed_and_one_that_exits_is_not() {
        for (stays, killed) in [(true, 1), (false, 0)] {
            let mut poll = poller();
            assert_eq!(poll(0, true, Ok(0), server(false, &[])).cause, None);
            let found = poll(1, stays, Ok(0), server(false, &[]));
            assert_eq!((found.pids_to_kill.len(), found.cause.is_some()), (killed, stays));
        }
    }

    #[test]
    fn clients_of_an_earlier_server_are_killed_and_those_on_a_whole_gpu_are_not() {
        let allocations = [allocation("a", Some(4)), allocation("b", Some(4)), allocation("c", None)];
        let processes = [process(1, "a", true), process(2, "b", true), process(3, "c", true)];
        let killed = |query: ServerQuery| {
            let (mut detector, start) = (FaultDetector::default(), Instant::now());
            let (containers, keeper) = (by_container(&allocations, &processes, &[]), Ok(DaemonStatus::default()));
            detector.diagnose(&containers, &keeper, query.clone(), start);
            detector.diagnose(&containers, &keeper, query, start + Duration::from_secs(1)).pids_to_kill
        };
        assert_eq!(killed(server(false, &[2])), [1].into());
        assert_eq!(killed(ServerQuery::Answered(None)), [1, 2].into());
    }

    #[test]
    fn a_container_whose_worker_exited_when_the_keeper_died_is_killed() {
        let mut poll = poller();
        poll(0, true, Ok(0), server(false, &[1]));
        let found = poll(1, false, Err("no keeper"), ServerQuery::NoDaemon);
        assert_eq!((found.containers_to_kill.len(), found.affected.len(), found.cause.is_some()), (1, 1, true));
    }

    #[test]
    fn a_process_that_started_while_the_daemon_was_down_is_killed_and_one_that_left_mps_itself_is_not() {
        let (allocations, outside) = ([allocation("a", Some(4))], [process(1, "a", false)]);
        let up = Ok(DaemonStatus { up: true, ..DaemonStatus::default() });
        for (outside_from, killed) in [(0, 0), (1, 1), (30, 1), (200, 0)] {
            let (mut detector, start) = (FaultDetector::default(), Instant::now());
            let poll = |second| {
                let containers = by_container(&allocations, &outside[..usize::from(second >= outside_from)], &[]);
                let query = if second == 1 { ServerQuery::NoDaemon } else { server(false, &[]) };
                detector.diagnose(&containers, &up, query, start + Duration::from_secs(second)).containers_to_kill.len()
            };
            assert_eq!((0..300).map(poll).sum::<usize>(), killed, "outside from {outside_from} s");
        }
    }

    #[test]
    fn without_answers_mps_counts_as_down_and_nothing_is_killed() {
        let mut poll = poller();
        for second in 0..5 {
            let found = poll(second, true, Err("no keeper"), ServerQuery::Failed("slow".into()));
            assert_eq!((found.mps, found.broken, found.pids_to_kill.len()), (MpsState::Down, false, 0));
        }
    }
}
