//! The state machine that decides, from queries of the MPS daemon, which clients have lost their server.
//!
//! When a server dies, its clients keep their GPU memory, but every CUDA call of theirs fails and the next server does
//! not list them. A client that is shutting down looks the same for a moment, so a missing client is only suspected at
//! first. "Missing" below means that NVML lists the process as an MPS client and the server, if any, does not.
//!
//! | State | Query result | Next state | Clients to kill |
//! |---|---|---|---|
//! | any | skipped, or failed | unchanged | none |
//! | any | the server is in `FAULT` | unchanged | all that it lists |
//! | `Verified` | the same server | unchanged | none |
//! | `Suspecting` | a suspect is still missing, for less than a second | `Suspecting`, those still missing | none |
//! | `Suspecting` | a suspect is still missing, for a second or more | `Unverified` | those still missing |
//! | otherwise | some clients are missing | `Suspecting`, from now | none |
//! | otherwise | a server, and no client is missing | `Verified` | none |
//! | otherwise | no server, and no client is missing | `Unverified` | none |

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use crate::mps::MpsServer;

/// A client that is shutting down is gone from NVML's list within this time.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);

/// The result of asking the MPS daemon about its server.
#[derive(Clone, Debug)]
pub enum ServerQuery {
    Skipped,
    /// The daemon answered. It has no server until a client connects.
    Answered(Option<MpsServer>),
    NoDaemon,
    /// The query timed out or failed, which says nothing about the clients.
    Failed(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ServerState {
    /// No server has been seen to list every client.
    #[default]
    Unverified,
    /// This server has listed every client, so none is left over from an earlier server. A client that it stops
    /// listing has disconnected by itself, and is left alone.
    Verified { server: u32 },
    /// These clients have been missing since `since`.
    Suspecting { suspects: BTreeSet<u32>, since: Instant },
}

impl ServerState {
    /// The next state and the PIDs to kill. `clients` are the MPS clients that NVML lists.
    pub fn next(self, query: &ServerQuery, clients: &BTreeSet<u32>, now: Instant) -> (Self, BTreeSet<u32>) {
        let none = BTreeSet::new();
        let server = match query {
            ServerQuery::Skipped | ServerQuery::Failed(_) => return (self, none),
            ServerQuery::Answered(Some(server)) if server.in_fault => {
                return (self, server.clients.iter().copied().collect());
            }
            ServerQuery::Answered(server) => server.as_ref(),
            ServerQuery::NoDaemon => None,
        };
        let is_missing = |pid: &u32| server.is_none_or(|server| !server.clients.contains(pid));
        let missing: BTreeSet<_> = clients.iter().copied().filter(is_missing).collect();
        match (self, server.map(|server| server.pid)) {
            (Self::Verified { server }, Some(pid)) if pid == server => (Self::Verified { server }, none),
            (Self::Suspecting { suspects, since }, _) if !suspects.is_disjoint(&missing) => {
                let suspects = &suspects & &missing;
                if now - since < SHUTDOWN_GRACE {
                    (Self::Suspecting { suspects, since }, none)
                } else {
                    (Self::Unverified, suspects)
                }
            }
            _ if !missing.is_empty() => (Self::Suspecting { suspects: missing, since: now }, none),
            (_, Some(server)) => (Self::Verified { server }, none),
            (_, None) => (Self::Unverified, none),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{ServerQuery::*, ServerState::*, *};

    #[test]
    fn every_transition() {
        let now = Instant::now() + Duration::from_secs(60);
        let suspecting = |pids: &[u32], millis_ago| Suspecting {
            suspects: pids.iter().copied().collect(),
            since: now - Duration::from_millis(millis_ago),
        };
        let active = |pid, clients: &[u32]| Answered(Some(MpsServer { pid, in_fault: false, clients: clients.into() }));
        let faulted = |clients: &[u32]| Answered(Some(MpsServer { pid: 9, in_fault: true, clients: clients.into() }));
        let verified = |server| Verified { server };

        /// What happens, the state, the query, NVML's clients; then the next state and the PIDs to kill.
        type Case = (&'static str, ServerState, ServerQuery, &'static [u32], ServerState, &'static [u32]);
        let cases: [Case; 17] = [
            ("nothing is asked", verified(9), Skipped, &[1], verified(9), &[]),
            ("the daemon is slow", suspecting(&[1], 5000), Failed("".into()), &[1], suspecting(&[1], 5000), &[]),
            ("a fatal GPU error", verified(9), faulted(&[1, 7]), &[1], verified(9), &[1, 7]),
            ("an idle GPU", Unverified, Answered(None), &[], Unverified, &[]),
            ("a first client", Unverified, active(9, &[1]), &[1], verified(9), &[]),
            ("a client disconnects", verified(9), active(9, &[]), &[1], verified(9), &[]),
            ("an idle server is stopped", verified(9), Answered(None), &[], Unverified, &[]),
            ("an idle server is replaced", verified(9), active(10, &[2]), &[2], verified(10), &[]),
            ("the server dies", verified(9), Answered(None), &[1, 2], suspecting(&[1, 2], 0), &[]),
            ("the daemon dies", verified(9), NoDaemon, &[1], suspecting(&[1], 0), &[]),
            ("a busy server is replaced", verified(9), active(10, &[2]), &[1, 2], suspecting(&[1], 0), &[]),
            ("a new monitor finds one", Unverified, active(10, &[2]), &[1, 2], suspecting(&[1], 0), &[]),
            ("one suspect exits", suspecting(&[1, 2], 999), Answered(None), &[2], suspecting(&[2], 999), &[]),
            ("every suspect exits", suspecting(&[1], 5000), active(10, &[]), &[], verified(10), &[]),
            ("a suspect is listed", suspecting(&[1], 5000), active(10, &[1]), &[1], verified(10), &[]),
            ("another goes missing", suspecting(&[1], 5000), active(10, &[]), &[2], suspecting(&[2], 0), &[]),
            ("a suspect stays missing", suspecting(&[1], 1000), NoDaemon, &[1, 2], Unverified, &[1]),
        ];
        for (name, state, query, clients, next, to_kill) in cases {
            let set = |pids: &[u32]| BTreeSet::from_iter(pids.iter().copied());
            assert_eq!(state.next(&query, &set(clients), now), (next, set(to_kill)), "{name}");
        }
    }
}
