//! Follows a process's GPU memory from the start of its exit until NVML no longer lists it.
//!
//! NVML lists such memory under the dead PID. This module remembers which container that PID was in. Memory that is not
//! freed in time is *orphaned*: forked children still have the process's descriptors open.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::usage::{OrphanedMemory, OwnedProcess};
use crate::{allocation::Owner, nvml::GpuProcess};

/// How long the driver may take to free a dead process's memory after its last descriptor is closed.
const RELEASE_DELAY: Duration = Duration::from_secs(2);

/// The memory of containers' processes that are exiting or dead.
#[derive(Debug, Default, PartialEq)]
pub struct LeftMemory {
    /// The PIDs whose memory is still expected to become free.
    pub being_freed: BTreeSet<u32>,
    pub orphans: Vec<OrphanedMemory>,
}

#[derive(Default)]
pub struct OrphanTracker {
    /// For each PID that NVML lists: its owner, and when the process was last alive or its memory was due to be freed.
    owners: BTreeMap<u32, (Owner, Instant)>,
}

impl OrphanTracker {
    /// `listed` are all processes that NVML lists, and `living` those of them that are alive and have an owner.
    /// `started_by` gives the owner of one that has started CUDA, since its whole life may pass between two polls.
    /// `will_be_freed` says whether something that will end by itself, such as the keeper's hold, keeps its memory.
    pub fn update<'a>(
        &mut self,
        listed: &[GpuProcess],
        living: &[OwnedProcess],
        started_by: impl Fn(u32) -> Option<&'a Owner>,
        will_be_freed: impl Fn(u32, &Owner) -> bool,
        now: Instant,
    ) -> LeftMemory {
        let mut before = std::mem::take(&mut self.owners);
        self.owners.extend(living.iter().map(|owned| (owned.process.pid, (owned.owner.clone(), now))));
        let mut left = LeftMemory::default();
        for &GpuProcess { pid, used_mib, .. } in listed {
            if self.owners.contains_key(&pid) {
                continue;
            }
            let known = before.remove(&pid).or_else(|| Some((started_by(pid)?.clone(), now)));
            let Some((owner, since)) = known else { continue };
            let since = if will_be_freed(pid, &owner) { now } else { since };
            if now - since < RELEASE_DELAY {
                left.being_freed.insert(pid);
            } else {
                left.orphans.push(OrphanedMemory { owner: owner.clone(), used_mib });
            }
            self.owners.insert(pid, (owner, since));
        }
        left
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
        let mut poll = |second, listed: &[GpuProcess], living: &[OwnedProcess], is_held: bool| {
            let left = tracker.update(listed, living, |_| None, |_, _| is_held, start + Duration::from_secs(second));
            (Vec::from_iter(left.being_freed), left.orphans)
        };
        let living = [OwnedProcess { process: listed[0].clone(), owner: owner("a") }];
        assert_eq!(poll(0, &listed, &living, false), (vec![], vec![]));
        assert_eq!(poll(9, &listed, &[], true), (vec![1], vec![]));
        assert_eq!(poll(10, &listed, &[], false), (vec![1], vec![]));
        assert_eq!(poll(11, &listed, &[], false), (vec![], vec![OrphanedMemory { owner: owner("a"), used_mib: 3000 }]));
        assert_eq!(poll(12, &[], &[], false), (vec![], vec![]));
        assert_eq!(poll(13, &listed, &[], false), (vec![], vec![]), "a process in no container has that PID now");
    }
}
