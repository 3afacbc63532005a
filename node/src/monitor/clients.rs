//! Remembers each CUDA process's container, from its start of CUDA until its memory is free, and the order in which
//! the processes came. Nothing here does I/O.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::snapshot::Snapshot;
use crate::allocation::AllocationId;

/// A process that has started CUDA is expected to make a context for this long. Some never do.
const CONTEXT_EXPECTED: Duration = Duration::from_secs(10);

struct Client {
    container: AllocationId,
    order: u64,
    /// When it started CUDA, as long as it has no context.
    starting_since: Option<Instant>,
}

#[derive(Default)]
pub struct ClientTracker {
    clients: BTreeMap<u32, Client>,
    count: u64,
}

impl ClientTracker {
    /// The process is about to start CUDA.
    pub fn on_start(&mut self, pid: u32, container: AllocationId, now: Instant) {
        self.count += 1;
        self.clients.insert(pid, Client { container, order: self.count, starting_since: Some(now) });
    }

    /// Returns the MPS clients that have a context for the first time.
    pub fn update(&mut self, seen: &Snapshot, is_alive: impl Fn(u32) -> bool) -> Vec<u32> {
        self.clients.retain(|pid, client| {
            let is_starting = client.starting_since.is_some_and(|since| seen.now - since < CONTEXT_EXPECTED);
            seen.has_context(*pid) || (is_starting && is_alive(*pid))
        });
        let mut new = Vec::new();
        for container in seen.shares() {
            for pid in container.mps_clients().map(|client| client.process.pid) {
                if self.clients.get(&pid).is_none_or(|known| known.container != container.allocation.id) {
                    self.on_start(pid, container.id(), seen.now);
                }
                new.extend(self.clients.get_mut(&pid).and_then(|client| client.starting_since.take()).map(|_| pid));
            }
        }
        new
    }

    pub fn container_of(&self, pid: u32) -> Option<&AllocationId> {
        self.clients.get(&pid).map(|client| &client.container)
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
