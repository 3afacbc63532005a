//! The share controller's index. It takes changes to pods, GpuShares and GpuNodes. It returns the shares that need a
//! reconcile, and each one's next status.
//!
//! A share's pods are kept in three sorted sets. A change to a pod moves one name, and a status reads only the first
//! few of each set, so neither costs more in a share with thousands of pods.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Duration,
};

use gpushare_api::{
    GpuNode, GpuShare, GpuShareSpec,
    share_status::{GpuShareStatus, MAX_LISTED},
};
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};

use super::{
    gpus::{ContainerGpu, MemoryByModel, NodeGpus},
    pod::SharePod,
    status::{self, PodCounts, PodWithGpus, StatusInput, StoredShare},
    usage_queue::UsageQueue,
};
use crate::{controllers::runner::Index, watch::Key};

/// The shortest time between two writes of a status in which only memory use has changed.
const USAGE_INTERVAL: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct ShareIndex {
    pods: HashMap<Key, SharePod>,
    nodes: HashMap<String, NodeGpus>,
    /// It also has the shares that were deleted while they still have pods.
    shares: HashMap<Key, ShareEntry>,
    memory: MemoryByModel,
    memory_changed: bool,
    dirty: HashSet<Key>,
    usage_queue: UsageQueue,
}

#[derive(Default)]
struct ShareEntry {
    share: Option<StoredShare>,
    waiting: BTreeSet<String>,
    with_problem: BTreeSet<String>,
    without_problem: BTreeSet<String>,
    /// Each spec that pods were admitted with, and how many.
    admitted: Vec<(GpuShareSpec, u32)>,
    /// When its status was last written.
    written: Option<Timestamp>,
}

/// A status to write, and the UID of its share.
#[derive(Debug)]
pub struct StatusUpdate {
    pub uid: String,
    pub status: GpuShareStatus,
}

impl ShareEntry {
    fn counts(&self) -> PodCounts {
        PodCounts {
            running: (self.with_problem.len() + self.without_problem.len()) as u32,
            waiting: self.waiting.len() as u32,
        }
    }

    fn count(&mut self, spec: &GpuShareSpec, step: i32) {
        match self.admitted.iter_mut().find(|(known, _)| known == spec) {
            Some((_, pods)) => *pods = pods.saturating_add_signed(step),
            None => self.admitted.push((spec.clone(), 1)),
        }
        self.admitted.retain(|(_, pods)| *pods > 0);
    }

    fn remove_pod(&mut self, pod: &str) {
        for list in [&mut self.waiting, &mut self.with_problem, &mut self.without_problem] {
            list.remove(pod);
        }
    }
}

impl ShareIndex {
    pub fn set_pod(&mut self, key: &Key, pod: Option<&Pod>) {
        let pod = pod.and_then(SharePod::of);
        if self.pods.get(key) == pod.as_ref() {
            return;
        }
        if let Some(old) = self.pods.remove(key) {
            self.edit(Key::new(&key.namespace, old.share.name), |entry| {
                entry.remove_pod(&key.name);
                entry.count(&old.share.spec, -1);
            });
        }
        if let Some(pod) = pod {
            self.edit(Key::new(&key.namespace, &pod.share.name), |entry| entry.count(&pod.share.spec, 1));
            self.pods.insert(key.clone(), pod);
            self.classify(key);
        }
    }

    pub fn set_gpu_node(&mut self, name: &str, node: Option<&GpuNode>) {
        let new = node.and_then(|node| node.status.as_ref()).map(|status| NodeGpus::of(name, status));
        let (old, none) = (self.nodes.remove(name).unwrap_or_default(), NodeGpus::default());
        let now = new.as_ref().unwrap_or(&none);
        self.memory_changed |= old.memory != now.memory;
        let tenants = old.containers.keys().chain(now.containers.keys());
        let moved: Vec<_> = tenants.filter(|pod| old.containers.get(pod) != now.containers.get(pod)).cloned().collect();
        self.nodes.extend(new.map(|new| (name.to_owned(), new)));
        moved.iter().for_each(|pod| self.classify(pod));
    }

    pub fn set_share(&mut self, key: &Key, share: Option<GpuShare>) {
        let share = share.map(|share| StoredShare {
            uid: share.metadata.uid.unwrap_or_default(),
            generation: share.metadata.generation,
            spec: share.spec,
            status: share.status.unwrap_or_default(),
        });
        self.edit(key.clone(), |entry| entry.share = share);
    }

    pub fn counts(&self, share: &Key) -> PodCounts {
        self.shares.get(share).map(ShareEntry::counts).unwrap_or_default()
    }

    /// The shares that exist.
    pub fn statuses(&self) -> impl Iterator<Item = (&Key, &GpuShareStatus)> {
        self.shares.iter().filter_map(|(key, entry)| Some((key, &entry.share.as_ref()?.status)))
    }

    /// The share's status, if it is time to write it.
    pub fn next_update(&mut self, key: &Key, now: Timestamp) -> Option<StatusUpdate> {
        let entry = self.shares.get(key)?;
        let share = entry.share.as_ref()?;
        let status = status::build(&self.status_input(&key.namespace, entry, share), now);
        if status == share.status {
            return None;
        }
        if without_usage(&status) == without_usage(&share.status) {
            if entry.written.is_some_and(|written| now < written + USAGE_INTERVAL) {
                self.dirty.insert(key.clone());
                return None;
            }
            if !self.usage_queue.take_turn(key) {
                return None;
            }
        }
        let uid = share.uid.clone();
        self.shares.get_mut(key)?.written = Some(now);
        Some(StatusUpdate { uid, status })
    }

    fn status_input<'a>(&'a self, namespace: &str, entry: &'a ShareEntry, share: &'a StoredShare) -> StatusInput<'a> {
        let find = |name: &'a String| {
            let (pod, containers) = self.pod(&Key::new(namespace, name))?;
            Some(PodWithGpus { name, pod, containers })
        };
        StatusInput {
            share,
            counts: entry.counts(),
            outdated_pods: entry.admitted.iter().filter(|(spec, _)| *spec != share.spec).map(|(_, pods)| pods).sum(),
            running: entry
                .with_problem
                .iter()
                .chain(&entry.without_problem)
                .take(MAX_LISTED)
                .filter_map(find)
                .collect(),
            waiting: entry.waiting.iter().take(MAX_LISTED).filter_map(find).collect(),
            memory: &self.memory,
        }
    }

    /// A pod, and its containers as its node's GpuNode reports them.
    fn pod(&self, key: &Key) -> Option<(&SharePod, Vec<&ContainerGpu>)> {
        let pod = self.pods.get(key)?;
        let containers = pod.node.as_ref().and_then(|node| self.nodes.get(node)?.containers.get(key));
        // The GpuNode may still report a deleted pod of the same name.
        Some((pod, containers.into_iter().flatten().filter(|container| container.pod_uid == pod.uid).collect()))
    }

    /// Puts a pod into the right one of its share's three sets.
    fn classify(&mut self, key: &Key) {
        let Some((pod, containers)) = self.pod(key) else { return };
        let is_waiting = pod.waiting.is_some() || containers.is_empty();
        let has_problem = containers.iter().any(|container| container.entry.problem.is_some());
        self.edit(Key::new(&key.namespace, &pod.share.name), |entry| {
            entry.remove_pod(&key.name);
            let list = match (is_waiting, has_problem) {
                (true, _) => &mut entry.waiting,
                (false, true) => &mut entry.with_problem,
                (false, false) => &mut entry.without_problem,
            };
            list.insert(key.name.clone());
        });
    }

    /// Changes a share's entry and marks it dirty, or drops it if it has neither a GpuShare nor pods.
    fn edit(&mut self, share: Key, edit: impl FnOnce(&mut ShareEntry)) {
        let entry = self.shares.entry(share.clone()).or_default();
        edit(entry);
        if entry.share.is_none() && entry.admitted.is_empty() {
            self.shares.remove(&share);
            self.dirty.remove(&share);
        } else {
            self.dirty.insert(share);
        }
    }
}

impl Index for ShareIndex {
    fn keys(&self) -> impl ExactSizeIterator<Item = &Key> {
        self.shares.keys()
    }

    fn contains(&self, key: &Key) -> bool {
        self.shares.contains_key(key)
    }

    fn take_dirty(&mut self) -> Vec<Key> {
        if std::mem::take(&mut self.memory_changed) {
            let old = std::mem::replace(&mut self.memory, MemoryByModel::of_all(self.nodes.values()));
            for (key, entry) in &self.shares {
                let Some(share) = &entry.share else { continue };
                let shown = |memory: &MemoryByModel| {
                    let free_is_shown = !entry.waiting.is_empty();
                    let largest = memory.for_share(&share.spec);
                    (
                        memory.is_empty(),
                        largest.map(|largest| (largest.possible, free_is_shown.then_some(largest.free))),
                    )
                };
                if shown(&old) != shown(&self.memory) {
                    self.dirty.insert(key.clone());
                }
            }
        }
        self.dirty.extend(self.usage_queue.release().into_iter().filter(|key| self.shares.contains_key(key)));
        self.dirty.drain().collect()
    }
}

fn without_usage(status: &GpuShareStatus) -> GpuShareStatus {
    let mut status = status.clone();
    // A process outside MPS is also in `problem`.
    status.pods.iter_mut().for_each(|pod| (pod.used_mib, pod.peak_mib, pod.mps) = Default::default());
    status
}
