//! Decides whether kill protection is shown to work on a GPU. Nothing here does I/O.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{frontend::KillProtection, snapshot::Snapshot, usage::Container};
use crate::keeper::protocol::DaemonStatus;

/// The keeper needs a moment to copy a new client's descriptors, and an exiting client closes its own early.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct ProtectionTracker {
    /// The MPS clients whose descriptors the keeper does not hold, and since when.
    not_held: BTreeMap<u32, Instant>,
}

impl ProtectionTracker {
    pub fn not_held(&self) -> impl Iterator<Item = u32> {
        self.not_held.keys().copied()
    }

    pub fn update(&mut self, seen: &Snapshot, hold_seconds: u64) -> KillProtection {
        let clients = seen.shares().flat_map(Container::mps_clients).map(|client| client.process.pid);
        let not_held = clients.filter(|pid| seen.keeper.is_ok() && !seen.daemon.held.contains(pid));
        self.not_held = not_held.map(|pid| (pid, self.not_held.get(&pid).copied().unwrap_or(seen.now))).collect();
        match seen.keeper {
            _ if hold_seconds == 0 => KillProtection::TurnedOff,
            Err(why) => KillProtection::NoKeeper(why.clone()),
            Ok(DaemonStatus { unprotected: Some(why), .. }) => KillProtection::CannotCopyDescriptors(why.clone()),
            Ok(_) if self.not_held.values().any(|since| seen.now - *since >= GRACE) => KillProtection::ClientNotHeld,
            Ok(_) => KillProtection::Holding { seconds: hold_seconds },
        }
    }
}
