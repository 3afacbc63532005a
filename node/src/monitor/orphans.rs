//! Finds GPU memory that outlives its process because forked children still have the process's descriptors open.
//!
//! NVML lists such memory under the dead PID. This module remembers which container that PID was in.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::usage::{OrphanedMemory, OwnedProcess};
use crate::{allocation::Owner, nvml::GpuProcess};

/// How long the driver may take to free a dead process's memory after its last descriptor is closed.
const RELEASE_DELAY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct OrphanTracker {
    /// For each PID that NVML lists: its owner, and when the process was last alive or held by the keeper.
    owners: BTreeMap<u32, (Owner, Instant)>,
}

impl OrphanTracker {
    /// `listed` are all processes that NVML lists, and `living` those of them that are alive and have an owner.
    /// `draining` are the dead ones whose descriptors the keeper holds, or `None` if the keeper does not answer.
    pub fn update(
        &mut self,
        listed: &[GpuProcess],
        living: &[OwnedProcess],
        draining: Option<&[u32]>,
        now: Instant,
    ) -> Vec<OrphanedMemory> {
        self.owners.retain(|pid, _| listed.iter().any(|process| process.pid == *pid));
        self.owners.extend(living.iter().map(|owned| (owned.process.pid, (owned.owner.clone(), now))));
        let orphans = listed.iter().filter_map(|process| {
            let (owner, last_seen) = self.owners.get_mut(&process.pid)?;
            if draining.is_none_or(|draining| draining.contains(&process.pid)) {
                *last_seen = now;
            }
            let is_orphaned = now - *last_seen >= RELEASE_DELAY;
            is_orphaned.then(|| OrphanedMemory { owner: owner.clone(), used_mib: process.used_mib })
        });
        orphans.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::owner;

    #[test]
    fn memory_that_outlasts_its_process_and_the_keepers_hold_is_orphaned() {
        let listed = [GpuProcess { pid: 1, used_mib: 3000, through_mps: true }];
        let (mut tracker, start) = (OrphanTracker::default(), Instant::now());
        let mut poll = |second, listed: &[GpuProcess], living: &[OwnedProcess], draining: Option<&[u32]>| {
            tracker.update(listed, living, draining, start + Duration::from_secs(second))
        };
        assert_eq!(poll(0, &listed, &[OwnedProcess { process: listed[0].clone(), owner: owner("a") }], Some(&[])), []);
        assert_eq!(poll(5, &listed, &[], Some(&[1])), []);
        assert_eq!(poll(9, &listed, &[], None), []);
        assert_eq!(poll(10, &listed, &[], Some(&[])), []);
        assert_eq!(poll(11, &listed, &[], Some(&[])), [OrphanedMemory { owner: owner("a"), used_mib: 3000 }]);
        assert_eq!(poll(12, &[], &[], Some(&[])), []);
    }
}
