//! The state machine that finds containers whose processes started CUDA while MPS was down.
//!
//! Such a process runs outside MPS, with no limits and no error, for as long as it lives. Its container is killed, so
//! that it restarts under MPS. A container that was outside MPS before the outage chose that, and is only reported. The
//! other containers are *exposed*: the outage may have left one of their processes outside MPS.
//!
//! | State | Input | Next state | Containers to kill |
//! |---|---|---|---|
//! | `NeverUp` | MPS is up | `Up` | none |
//! | `Up`, `AfterOutage` | MPS is broken | `AfterOutage`, exposing each container that was not outside MPS | as below |
//! | `AfterOutage` | an exposed container has a process outside MPS | `AfterOutage`, without it | that one |
//! | `AfterOutage` | two minutes have passed | `Up` | none |

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use crate::{
    allocation::{AllocationId, Owner},
    monitor::usage::Container,
};

/// NVML lists a process only once it has a context, which it may create this long after it started CUDA.
const EXPOSURE_WINDOW: Duration = Duration::from_secs(120);

#[derive(Default)]
enum OutageState {
    /// No container can have started yet.
    #[default]
    NeverUp,
    Up,
    /// MPS was last broken at `since`, while the `exposed` containers were on the GPU.
    AfterOutage {
        exposed: BTreeSet<AllocationId>,
        since: Instant,
    },
}

#[derive(Default)]
pub struct OutageTracker {
    state: OutageState,
    /// The containers that had a process outside MPS at the last poll.
    outside: BTreeSet<AllocationId>,
}

impl OutageTracker {
    /// Returns the containers to kill. `up`: new clients can connect. `broken`: CUDA is known to fail through MPS.
    pub fn update(&mut self, containers: &[Container], up: bool, broken: bool, now: Instant) -> Vec<Owner> {
        match &self.state {
            OutageState::NeverUp if up => self.state = OutageState::Up,
            OutageState::NeverUp => {}
            _ if broken => {
                let exposed = containers.iter().map(Container::id).filter(|id| !self.outside.contains(id)).collect();
                self.state = OutageState::AfterOutage { exposed, since: now };
            }
            OutageState::AfterOutage { since, .. } if now - *since > EXPOSURE_WINDOW => self.state = OutageState::Up,
            OutageState::Up | OutageState::AfterOutage { .. } => {}
        }
        let outside: Vec<_> =
            containers.iter().filter_map(|c| Some((c.id(), &c.outside_mps().next()?.owner))).collect();
        self.outside = outside.iter().map(|(id, _)| id.clone()).collect();
        let OutageState::AfterOutage { exposed, .. } = &mut self.state else { return Vec::new() };
        outside.into_iter().filter(|(id, _)| exposed.remove(id)).map(|(_, owner)| owner.clone()).collect()
    }
}
