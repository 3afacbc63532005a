//! Follows a process's GPU memory from the start of its exit until it is free.
//!
//! NVML goes on listing that memory under the process's PID. This module remembers which container the PID was in.
//! Memory that is not freed in time is *orphaned*, usually because forked children have the process's descriptors open.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::usage::{OrphanedMemory, OwnedProcess};
use crate::{allocation::Owner, nvml::GpuProcess};

/// How long the driver may take to free a dead process's memory after its last descriptor is closed.
const RELEASE_DELAY: Duration = Duration::from_secs(2);
/// How long processes may take to exit. After that their memory is no longer expected to become free.
const EXIT_LIMIT: Duration = Duration::from_secs(60);

/// What keeps the memory of a process that no longer runs, and will end by itself.
#[derive(Clone, Copy, PartialEq)]
pub enum KeptBy {
    /// The keeper holds its descriptors.
    Hold,
    /// The process, or another that has its descriptors, is expected to finish with them soon.
    Exit,
}

/// The memory of processes that are exiting or dead.
#[derive(Debug, Default, PartialEq)]
pub struct LeftMemory {
    /// The PIDs whose memory is still expected to become free.
    pub being_freed: BTreeSet<u32>,
    pub orphans: Vec<OrphanedMemory>,
}

#[derive(Default)]
struct Known {
    owner: Option<Owner>,
    /// When the process was last alive, or something kept its memory that ends by itself.
    last_kept: Option<Instant>,
    exiting_since: Option<Instant>,
}

#[derive(Default)]
pub struct OrphanTracker {
    /// For each PID that NVML lists.
    known: BTreeMap<u32, Known>,
}

impl OrphanTracker {
    /// `listed` are all processes that NVML lists, and `living` those of them that are alive and have an owner.
    /// `started_by` gives the owner of one that has started CUDA, since its whole life may pass between two polls.
    pub fn update<'a>(
        &mut self,
        listed: &[GpuProcess],
        living: &[OwnedProcess],
        started_by: impl Fn(u32) -> Option<&'a Owner>,
        kept_by: impl Fn(u32, Option<&Owner>) -> Option<KeptBy>,
        now: Instant,
    ) -> LeftMemory {
        self.known.retain(|pid, _| listed.iter().any(|process| process.pid == *pid));
        let alive = |owner: &Owner| Known { owner: Some(owner.clone()), last_kept: Some(now), exiting_since: None };
        let mut left = LeftMemory::default();
        for &GpuProcess { pid, used_mib, .. } in listed {
            if let Some(owned) = living.iter().find(|owned| owned.process.pid == pid) {
                self.known.insert(pid, alive(&owned.owner));
                continue;
            }
            let known = self.known.entry(pid).or_insert_with(|| started_by(pid).map(alive).unwrap_or_default());
            let kept_by = kept_by(pid, known.owner.as_ref());
            known.exiting_since = (kept_by == Some(KeptBy::Exit)).then(|| known.exiting_since.unwrap_or(now));
            let is_kept = kept_by.is_some() && known.exiting_since.is_none_or(|since| now - since < EXIT_LIMIT);
            if is_kept {
                known.last_kept = Some(now);
            }
            if known.last_kept.is_some_and(|at| now - at < RELEASE_DELAY) {
                left.being_freed.insert(pid);
            } else if let Some(owner) = known.owner.clone() {
                left.orphans.push(OrphanedMemory { owner, used_mib });
            }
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
            let kept_by = |_, _: Option<&Owner>| is_held.then_some(KeptBy::Hold);
            let left = tracker.update(listed, living, |_| None, kept_by, start + Duration::from_secs(second));
            (Vec::from_iter(left.being_freed), left.orphans)
        };
        let living = [OwnedProcess { process: listed[0].clone(), owner: owner("a") }];
        assert_eq!(poll(0, &listed, &living, false), (vec![], vec![]));
        assert_eq!(poll(1, &listed, &[], true), (vec![1], vec![]));
        assert_eq!(poll(99, &listed, &[], true), (vec![1], vec![]));
        assert_eq!(poll(100, &listed, &[], false), (vec![1], vec![]));
        assert_eq!(
            poll(101, &listed, &[], false),
            (vec![], vec![OrphanedMemory { owner: owner("a"), used_mib: 3000 }])
        );
        assert_eq!(poll(102, &[], &[], false), (vec![], vec![]));
        assert_eq!(poll(103, &listed, &[], false), (vec![], vec![]), "a process in no container has that PID now");
    }
}
