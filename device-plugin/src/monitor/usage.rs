//! Decides whose each GPU process is, who is over a share, and who has lost the MPS server.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    allocation::limits::limit_mib,
    gpu::{mps::Server, nvml::GpuProcess},
    process::Origin,
    state::{ContainerKey, Holding, Usage},
};

/// NVML counts 2 MiB more for a process than MPS's own limit does: one that fills its share exactly is not over.
const SLACK_MIB: u64 = 16;

/// A living process on the GPU.
#[derive(Clone, Debug)]
pub struct Sighting {
    pub process: GpuProcess,
    pub origin: Origin,
}

/// The memory of a dead process, kept by the descriptors that its forked children inherited.
#[derive(Clone, Debug, PartialEq)]
pub struct Legacy {
    pub origin: Origin,
    pub used_mib: u64,
}

/// One container and its living GPU processes.
#[derive(Debug)]
pub struct Tenancy<'a> {
    pub holding: &'a Holding,
    pub sightings: Vec<&'a Sighting>,
    pub legacies: Vec<&'a Legacy>,
}

/// A container's ID reaches the pod's status a moment after it starts. In a pod with one holding, none is needed.
pub fn attribute<'a>(holdings: &'a [Holding], sightings: &'a [Sighting], legacies: &'a [Legacy]) -> Vec<Tenancy<'a>> {
    let tenancy = |holding: &'a Holding| {
        let alone = holdings.iter().filter(|other| other.pod_uid == holding.pod_uid).count() == 1;
        let owns = |origin: &Origin| {
            origin.pod_uid == holding.pod_uid && (alone || holding.container_id.as_ref() == Some(&origin.container_id))
        };
        Tenancy {
            holding,
            sightings: sightings.iter().filter(|sighting| owns(&sighting.origin)).collect(),
            legacies: legacies.iter().filter(|legacy| owns(&legacy.origin)).collect(),
        }
    };
    holdings.iter().map(tenancy).collect()
}

impl<'a> Tenancy<'a> {
    pub fn used_mib(&self) -> u64 {
        self.sightings.iter().map(|sighting| sighting.process.used_mib).sum::<u64>() + self.inherited_mib()
    }

    fn inherited_mib(&self) -> u64 {
        self.legacies.iter().map(|legacy| legacy.used_mib).sum()
    }

    /// The container, if it would be over its share even with no CUDA process left.
    pub fn beyond_cure(&self) -> Option<&'a Origin> {
        let most = limit_mib(self.holding.gib?) + SLACK_MIB * self.legacies.len() as u64;
        self.legacies.first().map(|legacy| &legacy.origin).filter(|_| self.inherited_mib() > most)
    }

    /// A share container's processes that are MPS clients.
    pub fn clients(&self) -> impl Iterator<Item = &'a Sighting> {
        self.sightings.iter().copied().filter(|sighting| self.holding.gib.is_some() && sighting.process.through_mps)
    }

    /// A share container's processes that are outside MPS.
    pub fn strays(&self) -> impl Iterator<Item = &'a Sighting> {
        self.sightings.iter().copied().filter(|sighting| self.holding.gib.is_some() && !sighting.process.through_mps)
    }

    /// The fewest processes whose end brings the container within its share: the largest, and of equals the newest.
    pub fn victims(&self) -> Vec<&'a Sighting> {
        let Some(gib) = self.holding.gib else { return Vec::new() };
        let mut remaining = self.sightings.clone();
        remaining.sort_by_key(|sighting| (sighting.process.used_mib, sighting.process.pid));
        let mut used = self.used_mib();
        let mut victims = Vec::new();
        while used > limit_mib(gib) + SLACK_MIB * (remaining.len() + self.legacies.len()) as u64
            && let Some(largest) = remaining.pop()
        {
            used -= largest.process.used_mib;
            victims.push(largest);
        }
        victims
    }
}

/// Each container's use, with its peak and its count of kills carried on from `before`.
pub fn tally(tenancies: &[Tenancy], before: &BTreeMap<ContainerKey, Usage>) -> BTreeMap<ContainerKey, Usage> {
    let entry = |tenancy: &Tenancy| {
        let key = tenancy.holding.key();
        let (old, used_mib) = (before.get(&key).copied().unwrap_or_default(), tenancy.used_mib());
        let (processes, outside_mps) = (tenancy.sightings.len() as u32, tenancy.strays().count() as u32);
        (key, Usage { used_mib, peak_mib: old.peak_mib.max(used_mib), processes, outside_mps, kills: old.kills })
    };
    tenancies.iter().map(entry).collect()
}

/// The clients that have a context and that the server does not know: their own server is gone, and every CUDA call
/// of theirs fails. A client that is just leaving looks the same, so it takes two looks to be sure.
pub fn stranded(tenancies: &[Tenancy], server: Option<&Server>) -> BTreeSet<u32> {
    let clients = tenancies.iter().flat_map(Tenancy::clients).map(|sighting| sighting.process.pid);
    clients.filter(|pid| server.is_none_or(|server| !server.clients.contains(pid))).collect()
}

/// Whether every share could still be filled to its limit.
pub fn promises_hold(tenancies: &[Tenancy], free_mib: u64) -> bool {
    let owed = |tenancy: &Tenancy| limit_mib(tenancy.holding.gib.unwrap_or(0)).saturating_sub(tenancy.used_mib());
    tenancies.iter().map(owed).sum::<u64>() <= free_mib
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::holding;

    fn sighting(pid: u32, pod: &str, used_mib: u64) -> Sighting {
        let origin = Origin { pod_uid: pod.into(), container_id: format!("c{pid}") };
        Sighting { process: GpuProcess { pid, used_mib, through_mps: true }, origin }
    }

    fn victims(gib: Option<u32>, sizes: &[u64]) -> Vec<u32> {
        let sightings: Vec<_> = (1..).zip(sizes).map(|(pid, mib)| sighting(pid, "a", *mib)).collect();
        attribute(&[holding("a", gib)], &sightings, &[])[0].victims().iter().map(|victim| victim.process.pid).collect()
    }

    #[test]
    fn the_fewest_processes_are_ended() {
        assert_eq!(victims(Some(4), &[3590, 3590, 3590]), [3, 2]);
        assert_eq!(victims(Some(4), &[600, 3600, 600]), [2]);
        assert_eq!(victims(Some(4), &[9000]), [1]);
    }

    #[test]
    fn what_the_dead_left_to_their_children_counts() {
        let (holdings, living) = ([holding("a", Some(4))], [sighting(2, "a", 3590)]);
        let legacies = vec![Legacy { origin: sighting(1, "a", 0).origin, used_mib: 3590 }; 2];
        let once = &attribute(&holdings, &living, &legacies[..1])[0];
        assert_eq!((once.used_mib(), once.victims().len(), once.beyond_cure()), (7180, 1, None));
        assert_eq!(attribute(&holdings, &[], &legacies)[0].beyond_cure(), Some(&legacies[0].origin));
    }

    #[test]
    fn a_full_share_and_a_whole_gpu_are_not_over() {
        assert!(victims(Some(4), &[4098]).is_empty());
        assert!(victims(Some(4), &[2050, 2050]).is_empty());
        assert!(victims(None, &[16000]).is_empty());
    }

    #[test]
    fn two_containers_of_one_pod_are_told_apart_and_strangers_are_no_ones() {
        let second = Holding { container: "other".into(), container_id: Some("c2".into()), ..holding("a", Some(4)) };
        let holdings = [Holding { container_id: Some("c1".into()), ..holding("a", Some(4)) }, second];
        let sightings = [sighting(1, "a", 100), sighting(2, "a", 200), sighting(3, "b", 400)];
        assert_eq!(attribute(&holdings, &sightings, &[]).iter().map(Tenancy::used_mib).collect::<Vec<_>>(), [100, 200]);
    }

    #[test]
    fn the_peak_outlasts_the_use() {
        let holdings = [holding("a", Some(4))];
        let before = tally(&attribute(&holdings, &[sighting(1, "a", 900)], &[]), &BTreeMap::new());
        let after = tally(&attribute(&holdings, &[], &[]), &before);
        assert_eq!(after[&holdings[0].key()], Usage { peak_mib: 900, ..Usage::default() });
    }

    #[test]
    fn clients_of_an_earlier_server_are_stranded_and_a_whole_gpus_own_are_not() {
        let holdings = [holding("a", Some(4)), holding("b", Some(4)), holding("c", None)];
        let sightings = [sighting(1, "a", 600), sighting(2, "b", 600), sighting(3, "c", 600)];
        let tenancies = attribute(&holdings, &sightings, &[]);
        assert_eq!(stranded(&tenancies, Some(&Server { pid: 9, in_fault: false, clients: vec![2] })), [1].into());
        assert_eq!(stranded(&tenancies, None), [1, 2].into());
    }

    #[test]
    fn what_a_neighbour_may_still_take_is_not_free() {
        let (holdings, sightings) = ([holding("a", Some(4)), holding("b", Some(4))], [sighting(1, "a", 1024)]);
        let tenancies = attribute(&holdings, &sightings, &[]);
        assert_eq!((promises_hold(&tenancies, 7168), promises_hold(&tenancies, 7167)), (true, false));
    }
}
