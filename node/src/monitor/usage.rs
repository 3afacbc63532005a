//! Takes a GPU's allocations and processes, and works out what each container uses and which processes take it over
//! its share. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};

use gpushare_api::memory::limit_mib;

use super::frontend::ContainerUsage;
use crate::{
    allocation::{Allocation, AllocationId, Owner},
    nvml::{GpuProcess, GpuSample},
};

/// NVML counts 2 MiB more for a process than MPS's own limit does. With this allowance for each process, one that
/// fills its share exactly is not over it.
const TOLERANCE_MIB: u64 = 16;

/// A living process on the GPU that is in a container.
#[derive(Clone, Debug)]
pub struct OwnedProcess {
    pub process: GpuProcess,
    pub owner: Owner,
}

/// The memory of a process that no longer runs in its container. Usually forked children keep it, through the
/// descriptors that they inherited.
#[derive(Clone, Debug, PartialEq)]
pub struct OrphanedMemory {
    pub owner: Owner,
    pub used_mib: u64,
}

/// A container's allocation, with what it has on the GPU now.
#[derive(Debug)]
pub struct Container<'a> {
    pub allocation: &'a Allocation,
    pub processes: Vec<&'a OwnedProcess>,
    pub orphans: Vec<&'a OrphanedMemory>,
}

/// Sorts processes and orphaned memory by container.
pub fn by_container<'a>(
    allocations: &'a [Allocation],
    processes: &'a [OwnedProcess],
    orphans: &'a [OrphanedMemory],
) -> Vec<Container<'a>> {
    let container = |allocation: &'a Allocation| {
        let is_own = |owner| owns(allocation, allocations.iter(), owner);
        Container {
            allocation,
            processes: processes.iter().filter(|owned| is_own(&owned.owner)).collect(),
            orphans: orphans.iter().filter(|orphan| is_own(&orphan.owner)).collect(),
        }
    };
    allocations.iter().map(container).collect()
}

/// The share container of a process that may have no context yet.
pub fn container_of<'a>(containers: &'a [Container<'a>], owner: &Owner) -> Option<&'a Container<'a>> {
    let all = || containers.iter().map(|container| container.allocation);
    containers.iter().find(|container| container.limit_mib().is_some() && owns(container.allocation, all(), owner))
}

/// In a workload that has several allocations on this GPU, the container's name decides. Its ID is only the second
/// choice, because the front end learns that late after a restart, or not at all.
fn owns<'a>(allocation: &Allocation, all: impl Iterator<Item = &'a Allocation>, owner: &Owner) -> bool {
    let is_same_container = match &owner.container {
        Some(name) => *name == allocation.id.container,
        None => allocation.container_id.as_ref() == Some(&owner.container_id),
    };
    owner.workload == allocation.id.workload
        && (is_same_container || all.filter(|other| other.id.workload == owner.workload).count() == 1)
}

impl<'a> Container<'a> {
    pub fn id(&self) -> AllocationId {
        self.allocation.id.clone()
    }

    /// `None` if it has the whole GPU.
    pub fn limit_mib(&self) -> Option<u64> {
        self.allocation.memory_gib.map(limit_mib)
    }

    /// The memory that is kept for it.
    pub fn promised_gib(&self) -> u32 {
        self.allocation.memory_gib.filter(|_| !self.allocation.standby && !self.allocation.unbooked).unwrap_or(0)
    }

    pub fn used_mib(&self) -> u64 {
        self.processes.iter().map(|owned| owned.process.used_mib).sum::<u64>() + self.orphaned_mib()
    }

    fn orphaned_mib(&self) -> u64 {
        self.orphans.iter().map(|orphan| orphan.used_mib).sum()
    }

    /// Its processes that are MPS clients. A container with a whole GPU has none that are ours to manage.
    pub fn mps_clients(&self) -> impl Iterator<Item = &'a OwnedProcess> {
        self.share_processes().filter(|owned| owned.process.through_mps)
    }

    /// Its processes that should be MPS clients and are not.
    pub fn outside_mps(&self) -> impl Iterator<Item = &'a OwnedProcess> {
        self.share_processes().filter(|owned| !owned.process.through_mps)
    }

    fn share_processes(&self) -> impl Iterator<Item = &'a OwnedProcess> {
        self.processes.iter().copied().filter(|_| self.allocation.memory_gib.is_some())
    }

    /// The fewest processes to kill so that the container is within its share: the largest first, and among equals
    /// the one with the highest PID, which is usually the newest.
    pub fn processes_to_kill(&self) -> Vec<&'a OwnedProcess> {
        let Some(limit) = self.limit_mib() else { return Vec::new() };
        let mut remaining = self.processes.clone();
        remaining.sort_by_key(|owned| (owned.process.used_mib, owned.process.pid));
        let mut used = self.used_mib();
        let mut victims = Vec::new();
        while used > limit + TOLERANCE_MIB * (remaining.len() + self.orphans.len()) as u64
            && let Some(largest) = remaining.pop()
        {
            used -= largest.process.used_mib;
            victims.push(largest);
        }
        victims
    }

    /// The container, if its orphaned memory alone is over its share. Killing CUDA processes cannot free that memory.
    pub fn container_to_kill(&self) -> Option<&'a Owner> {
        let most = self.limit_mib()? + TOLERANCE_MIB * self.orphans.len() as u64;
        self.orphans.first().map(|orphan| &orphan.owner).filter(|_| self.orphaned_mib() > most)
    }
}

/// Each container's usage. Its peak, and the figures that are kept elsewhere, are carried over from `before`.
pub fn summarize(
    containers: &[Container],
    before: &BTreeMap<AllocationId, ContainerUsage>,
) -> BTreeMap<AllocationId, ContainerUsage> {
    let entry = |container: &Container| {
        let (old, used_mib) = (before.get(&container.allocation.id).copied().unwrap_or_default(), container.used_mib());
        let usage = ContainerUsage {
            used_mib,
            peak_mib: old.peak_mib.max(used_mib),
            processes: container.processes.len() as u32,
            outside_mps: container.outside_mps().count() as u32,
            ..old
        };
        (container.id(), usage)
    };
    containers.iter().map(entry).collect()
}

/// Whether the GPU's free memory is enough for every container to fill its share.
pub fn all_shares_fit(containers: &[Container], free_mib: u64) -> bool {
    let unused = |container: &Container| limit_mib(container.promised_gib()).saturating_sub(container.used_mib());
    containers.iter().map(unused).sum::<u64>() <= free_mib
}

/// Whether a process may start before the memory of the `releasing` ones is free. A container that has booked nothing may
/// want all of the card, so beside one that memory must also be a small part of it.
pub fn has_room_to_start(containers: &[Container], sample: &GpuSample, releasing: &BTreeSet<u32>) -> bool {
    let held = sample.processes.iter().filter(|process| releasing.contains(&process.pid));
    let is_little = held.map(|process| process.used_mib).sum::<u64>() <= sample.free_mib / 4;
    all_shares_fit(containers, sample.free_mib)
        && (is_little || !containers.iter().any(|each| each.allocation.unbooked))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::allocation;

    fn process(pid: u32, workload: &str, used_mib: u64) -> OwnedProcess {
        let owner = Owner { workload: workload.into(), container_id: format!("c{pid}"), container: None };
        OwnedProcess { process: GpuProcess { pid, used_mib, through_mps: true }, owner }
    }

    fn victims(gib: Option<u32>, sizes: &[u64]) -> Vec<u32> {
        let processes: Vec<_> = (1..).zip(sizes).map(|(pid, mib)| process(pid, "a", *mib)).collect();
        let allocations = [allocation("a", gib)];
        by_container(&allocations, &processes, &[])[0].processes_to_kill().iter().map(|p| p.process.pid).collect()
    }

    #[test]
    fn the_fewest_processes_are_killed() {
        assert_eq!(victims(Some(4), &[3590, 3590, 3590]), [3, 2]);
        assert_eq!(victims(Some(4), &[600, 3600, 600]), [2]);
        assert_eq!(victims(Some(4), &[9000]), [1]);
    }

    #[test]
    fn orphaned_memory_counts_against_the_share() {
        let (allocations, living) = ([allocation("a", Some(4))], [process(2, "a", 3590)]);
        let orphans = vec![OrphanedMemory { owner: process(1, "a", 0).owner, used_mib: 3590 }; 2];
        let once = &by_container(&allocations, &living, &orphans[..1])[0];
        assert_eq!((once.used_mib(), once.processes_to_kill().len(), once.container_to_kill()), (7180, 1, None));
        assert_eq!(by_container(&allocations, &[], &orphans)[0].container_to_kill(), Some(&orphans[0].owner));
    }

    #[test]
    fn a_full_share_and_a_whole_gpu_are_not_over() {
        assert!(victims(Some(4), &[4098]).is_empty());
        assert!(victims(Some(4), &[2050, 2050]).is_empty());
        assert!(victims(None, &[16000]).is_empty());
    }

    #[test]
    fn two_containers_of_one_workload_are_told_apart_and_other_processes_count_for_neither() {
        let mut allocations =
            ["c1", "c2"].map(|id| Allocation { container_id: Some(id.into()), ..allocation("a", Some(4)) });
        allocations[1].id.container = "other".into();
        let processes = [process(1, "a", 100), process(2, "a", 200), process(3, "b", 400)];
        let used: Vec<_> = by_container(&allocations, &processes, &[]).iter().map(Container::used_mib).collect();
        assert_eq!(used, [100, 200]);
    }

    #[test]
    fn a_restarted_container_is_found_by_name_while_its_new_id_is_unknown() {
        let mut allocations =
            ["c1", "c2"].map(|id| Allocation { container_id: Some(id.into()), ..allocation("a", Some(4)) });
        allocations[1].id.container = "other".into();
        let mut restarted = [process(3, "a", 5912)];
        restarted[0].owner.container = Some("other".into());
        let used: Vec<_> = by_container(&allocations, &restarted, &[]).iter().map(Container::used_mib).collect();
        assert_eq!(used, [0, 5912]);
    }

    #[test]
    fn the_peak_is_kept_after_the_memory_is_freed() {
        let allocations = [allocation("a", Some(4))];
        let before = summarize(&by_container(&allocations, &[process(1, "a", 900)], &[]), &BTreeMap::new());
        let after = summarize(&by_container(&allocations, &[], &[]), &before);
        assert_eq!(after[&allocations[0].id], ContainerUsage { peak_mib: 900, ..ContainerUsage::default() });
    }

    #[test]
    fn a_container_on_standby_has_its_limit_and_is_promised_nothing() {
        let mut allocations = [allocation("a", Some(4)), allocation("a", Some(4))];
        (allocations[1].id.container, allocations[1].standby) = ("other".into(), true);
        assert!(all_shares_fit(&by_container(&allocations, &[], &[]), 4096));
        let mut greedy = [process(1, "a", 5000)];
        greedy[0].owner.container = Some("other".into());
        assert_eq!(by_container(&allocations, &greedy, &[])[1].processes_to_kill().len(), 1);
    }

    #[test]
    fn what_a_neighbour_may_still_take_is_not_free() {
        let (allocations, processes) = ([allocation("a", Some(4)), allocation("b", Some(4))], [process(1, "a", 1024)]);
        let containers = by_container(&allocations, &processes, &[]);
        assert_eq!((all_shares_fit(&containers, 7168), all_shares_fit(&containers, 7167)), (true, false));
    }
}
