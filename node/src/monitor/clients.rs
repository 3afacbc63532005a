//! Remembers each CUDA process's container, from its start of CUDA until its memory is free, and the order in which
//! the processes came. Nothing here does I/O.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::snapshot::Snapshot;
use crate::allocation::{AllocationId, Owner};

/// A process that has started CUDA is expected to make a context for this long. Some never do.
const CONTEXT_EXPECTED: Duration = Duration::from_secs(10);

/// A process that has started CUDA, and that no poll has seen alive with a context. It may have had one in between.
pub struct UnseenClient {
    pub pid: u32,
    pub container: AllocationId,
    pub owner: Owner,
}

struct Client {
    container: AllocationId,
    owner: Owner,
    order: u64,
    /// When it started CUDA, as long as it has no context.
    starting_since: Option<Instant>,
}

#[derive(Default)]
pub struct ClientTracker {
    clients: BTreeMap<u32, Client>,
    count: u64,
    unseen: Vec<UnseenClient>,
}

impl ClientTracker {
    /// The process is about to start CUDA.
    pub fn on_start(&mut self, pid: u32, container: AllocationId, owner: Owner, now: Instant) {
        self.count += 1;
        self.clients.insert(pid, Client { container, owner, order: self.count, starting_since: Some(now) });
    }

    /// Returns the MPS clients that have a context for the first time.
    pub fn update(&mut self, seen: &Snapshot, is_running: impl Fn(u32) -> bool) -> Vec<u32> {
        let starting = self.clients.iter().filter(|(_, client)| client.starting_since.is_some());
        self.unseen = starting
            .map(|(&pid, client)| UnseenClient {
                pid,
                container: client.container.clone(),
                owner: client.owner.clone(),
            })
            .collect();
        self.clients.retain(|pid, client| {
            // A dead process is unseen for this poll only, however long the keeper holds its memory.
            client.starting_since = client.starting_since.filter(|_| is_running(*pid));
            seen.has_context(*pid) || client.starting_since.is_some_and(|since| seen.now - since < CONTEXT_EXPECTED)
        });
        let mut new = Vec::new();
        for container in seen.shares() {
            for (pid, owner) in container.mps_clients().map(|client| (client.process.pid, &client.owner)) {
                if self.clients.get(&pid).is_none_or(|known| known.container != container.allocation.id) {
                    self.on_start(pid, container.id(), owner.clone(), seen.now);
                }
                new.extend(self.clients.get_mut(&pid).and_then(|client| client.starting_since.take()).map(|_| pid));
            }
        }
        self.unseen.retain(|client| !new.contains(&client.pid));
        new
    }

    /// Includes those that have exited since the poll before.
    pub fn unseen(&self) -> &[UnseenClient] {
        &self.unseen
    }

    pub fn container_of(&self, pid: u32) -> Option<&AllocationId> {
        self.clients.get(&pid).map(|client| &client.container)
    }

    pub fn owner_of(&self, pid: u32) -> Option<&Owner> {
        self.clients.get(&pid).map(|client| &client.owner)
    }

    /// The higher, the newer.
    pub fn order(&self, pid: u32) -> u64 {
        self.clients.get(&pid).map_or(u64::MAX, |client| client.order)
    }

    /// The number of the container's processes that are about to make a context.
    pub fn starting(&self, container: &AllocationId) -> usize {
        self.clients.values().filter(|client| client.container == *container && client.starting_since.is_some()).count()
    }
}
