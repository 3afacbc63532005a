//! Watches each of a GPU's MPS daemons: queries it, works out which processes are its clients, and has a
//! [`FaultDetector`] of its own diagnose it.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{task::JoinSet, time::timeout_at};

use super::{
    backends::Backends,
    fault::{Diagnosis, FaultDetector, KeeperResult, ServerQuery},
    snapshot::Snapshot,
    usage::{Container, OwnedProcess},
};
use crate::{
    keeper::protocol::FATAL_GPU_ERROR,
    mps::{MpsControl, NoDaemon},
    state_dir::{DaemonId, SHARED_DAEMON},
};

/// A query takes some milliseconds. A poll waits no longer than this for one, so that the memory cap goes on while a
/// daemon hangs. A later poll gets the result.
const QUERY_WAIT: Duration = Duration::from_millis(700);
/// An extra daemon that has not answered for this long is restarted. `health` decides that for the shared one.
const EXTRA_RESTART_AFTER: Duration = Duration::from_secs(60);

pub struct DaemonDiagnosis {
    pub diagnosis: Diagnosis,
    /// This poll is the first to see the daemon's present fatal GPU error.
    pub is_new_fault: bool,
    /// While a query is unanswered: the time since the poll that began to wait for an answer.
    pub silent_for: Option<Duration>,
    /// The processes that the keeper has seen connect to it.
    pub connected: Vec<u32>,
}

struct Watch {
    mps: Arc<dyn MpsControl>,
    faults: FaultDetector,
    query: JoinSet<ServerQuery>,
    unanswered_since: Option<Instant>,
    /// Since when, and why, its queries have failed.
    failing: Option<(Instant, String)>,
    was_broken: bool,
}

#[derive(Default)]
pub struct Daemons {
    watches: BTreeMap<DaemonId, Watch>,
    /// The daemon of each MPS client.
    clients: BTreeMap<u32, DaemonId>,
}

impl Daemons {
    pub fn clients(&self) -> &BTreeMap<u32, DaemonId> {
        &self.clients
    }

    /// Whether some clients of the shared daemon may have lost their server, and it is too early to tell.
    pub fn has_suspects(&self) -> bool {
        self.watches.get(&SHARED_DAEMON).is_some_and(|watch| watch.faults.has_suspects())
    }

    pub fn shared_is_silent(&self) -> bool {
        self.watches.get(&SHARED_DAEMON).is_some_and(|watch| watch.failing.is_some())
    }

    /// The extra daemons that should be restarted now.
    pub fn take_hung(&mut self, now: Instant) -> Vec<DaemonId> {
        let is_due = |(since, _): &mut (Instant, String)| now - *since >= EXTRA_RESTART_AFTER;
        let extra = self.watches.iter_mut().filter(|(id, _)| **id != SHARED_DAEMON);
        extra.filter_map(|(id, watch)| watch.failing.take_if(is_due).map(|_| *id)).collect()
    }

    /// `assigned` gives the daemon that a container's new processes join. `force_query` is for the shared daemon.
    /// `is_exempt` says of a process outside MPS that it was sent there on purpose.
    pub async fn diagnose(
        &mut self,
        seen: &Snapshot<'_>,
        backends: &Backends,
        assigned: impl Fn(&Container) -> DaemonId,
        is_exempt: impl Fn(u32) -> bool,
        force_query: bool,
    ) -> BTreeMap<DaemonId, DaemonDiagnosis> {
        let extra = seen.daemon.extra_daemons.iter().flat_map(BTreeMap::keys);
        let ids: BTreeSet<_> = extra.chain(self.clients.values()).copied().chain([SHARED_DAEMON]).collect();
        self.watches.retain(|id, _| ids.contains(id));
        for id in ids {
            let watch = self.watches.entry(id).or_insert_with(|| Watch::new((backends.mps)(id)));
            let is_forced = watch.failing.is_some() || (force_query && id == SHARED_DAEMON);
            if is_forced || watch.faults.needs_query(&status_of(seen.keeper, id), seen.now) {
                watch.start_query();
            }
        }
        let (deadline, mut queries) = (tokio::time::Instant::now() + QUERY_WAIT, BTreeMap::new());
        for (id, watch) in &mut self.watches {
            queries.insert(*id, watch.query_result(deadline, seen.now).await);
        }
        self.attribute_clients(seen, &queries, &assigned);

        let clients = &self.clients;
        let diagnose = |((id, watch), query): ((&DaemonId, &mut Watch), ServerQuery)| {
            let view = |container: &'_ Container<'_>| -> bool {
                assigned(container) == *id || container.mps_clients().any(|c| clients.get(&c.process.pid) == Some(id))
            };
            let belongs = |owned: &&OwnedProcess| match owned.process.through_mps {
                true => clients.get(&owned.process.pid) == Some(id),
                false => !is_exempt(owned.process.pid),
            };
            let own: Vec<_> = (seen.containers.iter().filter(|container| view(container)))
                .map(|container| Container {
                    allocation: container.allocation,
                    processes: container.processes.iter().copied().filter(belongs).collect(),
                    orphans: Vec::new(),
                })
                .collect();
            let status = status_of(seen.keeper, *id);
            let diagnosis = watch.faults.diagnose(&own, &status, query, seen.now);
            // The late answer to a slow query shows the same fault again.
            let is_broken = diagnosis.cause.is_some() || (watch.was_broken && watch.unanswered_since.is_some());
            let was_broken = mem::replace(&mut watch.was_broken, is_broken);
            let is_new_fault = !was_broken && diagnosis.cause.as_deref() == Some(FATAL_GPU_ERROR);
            (
                *id,
                DaemonDiagnosis {
                    diagnosis,
                    is_new_fault,
                    silent_for: watch.unanswered_since.map(|since| seen.now - since),
                    connected: status.unwrap_or_default().connected,
                },
            )
        };
        self.watches.iter_mut().zip(queries.into_values()).map(diagnose).collect()
    }

    /// A client that no daemon has named yet is taken to have joined the one that its container is assigned.
    fn attribute_clients(
        &mut self,
        seen: &Snapshot,
        queries: &BTreeMap<DaemonId, ServerQuery>,
        assigned: impl Fn(&Container) -> DaemonId,
    ) {
        let before = mem::take(&mut self.clients);
        for container in seen.containers {
            for pid in container.mps_clients().map(|client| client.process.pid) {
                self.clients.insert(pid, before.get(&pid).copied().unwrap_or_else(|| assigned(container)));
            }
        }
        for (id, query) in queries {
            let logged = status_of(seen.keeper, *id).unwrap_or_default().connected;
            let listed = if let ServerQuery::Answered(Some(server)) = query { &server.clients[..] } else { &[] };
            self.clients.extend(logged.iter().chain(listed).map(|pid| (*pid, *id)));
        }
    }
}

fn status_of(keeper: &KeeperResult, id: DaemonId) -> KeeperResult {
    let status = keeper.as_ref().map_err(String::clone)?;
    let own =
        if id == SHARED_DAEMON { Some(status) } else { status.extra_daemons.as_ref().and_then(|all| all.get(&id)) };
    Ok(own.cloned().unwrap_or_default())
}

impl Watch {
    fn new(mps: Arc<dyn MpsControl>) -> Self {
        let (faults, query) = (FaultDetector::default(), JoinSet::new());
        let mut watch = Self { mps, faults, query, unanswered_since: None, failing: None, was_broken: false };
        watch.start_query();
        watch
    }

    fn start_query(&mut self) {
        if self.query.is_empty() {
            let mps = self.mps.clone();
            self.query.spawn(async move {
                match mps.server().await {
                    Ok(server) => ServerQuery::Answered(server),
                    Err(error) if error.is::<NoDaemon>() => ServerQuery::NoDaemon,
                    Err(error) => ServerQuery::Failed(format!("{error:#}")),
                }
            });
        }
    }

    async fn query_result(&mut self, deadline: tokio::time::Instant, now: Instant) -> ServerQuery {
        match timeout_at(deadline, self.query.join_next()).await {
            Ok(Some(Ok(ServerQuery::Failed(why)))) => self.failing.get_or_insert((now, String::new())).1 = why,
            Ok(Some(Ok(answer))) => {
                (self.failing, self.unanswered_since) = (None, None);
                return answer;
            }
            Ok(_) => {}
            Err(_) => self.unanswered_since = self.unanswered_since.or(Some(now)),
        }
        self.failing.as_ref().map_or(ServerQuery::Skipped, |(_, why)| ServerQuery::Failed(why.clone()))
    }
}
