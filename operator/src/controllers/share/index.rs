//! The share controller's index. It takes changes to the watched objects. It returns the shares that need a reconcile,
//! and each one's next status.
//!
//! A share's pods are kept in three sorted sets. A change to a pod moves one name, and a status reads only the first
//! few of each set, so neither costs more in a share with thousands of pods.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    time::Duration,
};

use gpushare_api::{
    GpuNode, GpuShare, GpuShareSpec,
    reason::WorkloadReason,
    share_status::{BlockedWorkload, GpuShareStatus, MAX_LISTED},
};
use k8s_openapi::{
    api::core::v1::{Event, Pod, ResourceQuota},
    jiff::Timestamp,
};
use kube::core::ObjectMeta;

use super::{
    blocked,
    gpus::{ContainerGpu, NodeGpus},
    namespace::{self, NamespaceLabels, NamespacePolicy, Quota},
    pacing::{Pacing, Turn},
    pod::SharePod,
    refusal::RefusalInput,
    room::{Capacity, GpuOffer, Room, RoomInput},
    status::{self, PodCounts, PodWithGpus, StatusInput, StoredShare},
    workload::PodController,
    workload_index::WorkloadIndex,
};
use crate::{controllers::runner::Index, watch::Key};

/// A rolling update that goes well also looks stuck for a moment, between an old pod's end and the new one's binding.
const STUCK_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct ShareIndex {
    pods: HashMap<Key, SharePod>,
    nodes: HashMap<String, NodeGpus>,
    unschedulable_nodes: HashSet<String>,
    namespaces: HashMap<String, NamespaceEntry>,
    /// It also has the shares that were deleted while they still have pods.
    shares: BTreeMap<Key, ShareEntry>,
    /// For a namespace that has no limit of its own.
    max_isolated_gpus: Option<u32>,
    capacity: Capacity,
    capacity_changed: bool,
    dirty: HashSet<Key>,
    pacing: Pacing,
}

#[derive(Default)]
struct NamespaceEntry {
    policy: NamespacePolicy,
    workloads: WorkloadIndex,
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
    /// As it was when its status was last built.
    room: Room,
    /// Since when one of its rolling updates has looked stuck.
    stuck_since: Option<Timestamp>,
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
    pub fn new(max_isolated_gpus: Option<u32>) -> Self {
        Self { max_isolated_gpus, ..Self::default() }
    }

    pub fn set_pod(&mut self, key: &Key, pod: Option<&Pod>) {
        let pod = pod.and_then(SharePod::of);
        if self.pods.get(key) == pod.as_ref() {
            return;
        }
        if let Some(old) = self.pods.remove(key) {
            self.edit_namespace(&key.namespace, |namespace| namespace.workloads.count_pod(&old, -1));
            self.edit(Key::new(&key.namespace, old.share.name), |entry| {
                entry.remove_pod(&key.name);
                entry.count(&old.share.spec, -1);
            });
        }
        if let Some(pod) = pod {
            self.edit_namespace(&key.namespace, |namespace| namespace.workloads.count_pod(&pod, 1));
            self.edit(Key::new(&key.namespace, &pod.share.name), |entry| entry.count(&pod.share.spec, 1));
            self.pods.insert(key.clone(), pod);
            self.classify(key);
        }
    }

    pub fn set_gpu_node(&mut self, name: &str, node: Option<&GpuNode>) {
        let new = node.and_then(|node| node.status.as_ref()).map(|status| NodeGpus::of(name, status));
        let (old, none) = (self.nodes.remove(name).unwrap_or_default(), NodeGpus::default());
        let now = new.as_ref().unwrap_or(&none);
        self.capacity_changed |= old.offers != now.offers;
        let tenants = old.containers.keys().chain(now.containers.keys());
        let moved: Vec<_> = tenants.filter(|pod| old.containers.get(pod) != now.containers.get(pod)).cloned().collect();
        self.nodes.extend(new.map(|new| (name.to_owned(), new)));
        moved.iter().for_each(|pod| self.classify(pod));
    }

    pub fn set_unschedulable(&mut self, node: &str, unschedulable: bool) {
        let nodes = &mut self.unschedulable_nodes;
        self.capacity_changed |= if unschedulable { nodes.insert(node.into()) } else { nodes.remove(node) };
    }

    pub fn set_share(&mut self, key: &Key, share: Option<GpuShare>) {
        let share = share.map(|share| StoredShare {
            changed: namespace::last_change(&share.metadata),
            uid: share.metadata.uid.unwrap_or_default(),
            generation: share.metadata.generation,
            spec: share.spec,
            status: share.status.unwrap_or_default(),
        });
        self.edit(key.clone(), |entry| entry.share = share);
    }

    pub fn set_workload<K: PodController>(&mut self, key: &Key, object: Option<&K>) {
        let (id, new) = ((K::kind(&()).into_owned(), key.name.clone()), object.and_then(K::workload));
        if self.namespaces.get(&key.namespace).and_then(|entry| entry.workloads.workloads.get(&id)) == new.as_ref() {
            return;
        }
        self.mark_namespace(&key.namespace);
        self.edit_namespace(&key.namespace, |namespace| match new {
            Some(new) => namespace.workloads.workloads.insert(id, new),
            None => namespace.workloads.workloads.remove(&id),
        });
    }

    /// Takes an event with the reason `FailedCreate`.
    pub fn set_event(&mut self, key: &Key, event: Option<&Event>) {
        self.mark_namespace(&key.namespace);
        self.edit_namespace(&key.namespace, |namespace| namespace.workloads.set_event(&key.name, event));
    }

    pub fn set_quota(&mut self, key: &Key, quota: Option<&ResourceQuota>) {
        self.mark_namespace(&key.namespace);
        self.edit_namespace(&key.namespace, |namespace| match quota {
            Some(quota) => namespace.policy.quotas.insert(key.name.clone(), Quota::of(quota)),
            None => namespace.policy.quotas.remove(&key.name),
        });
    }

    pub fn set_namespace(&mut self, name: &str, metadata: Option<&ObjectMeta>) {
        self.mark_namespace(name);
        self.edit_namespace(name, |namespace| namespace.policy.labels = metadata.map(NamespaceLabels::of));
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
        let room = self.room(key, self.shares.get(key)?)?;
        let blocked = self.blocked_workloads(key, &room, now);
        self.shares.get_mut(key)?.room = room;

        let entry = self.shares.get(key)?;
        let share = entry.share.as_ref()?;
        let status = status::build(&self.status_input(&key.namespace, entry, share, blocked), now);
        if status == share.status {
            return None;
        }
        match self.pacing.turn(key, &share.status, &status, entry.written, now) {
            Turn::Now => {}
            Turn::Queued => return None,
            Turn::TooSoon => {
                self.dirty.insert(key.clone());
                return None;
            }
        }
        let uid = share.uid.clone();
        self.shares.get_mut(key)?.written = Some(now);
        Some(StatusUpdate { uid, status })
    }

    fn room(&self, key: &Key, entry: &ShareEntry) -> Option<Room> {
        let spec = &entry.share.as_ref()?.spec;
        let first = entry.without_problem.iter().chain(&entry.with_problem).chain(&entry.waiting).next();
        let first = first.and_then(|name| self.pod(&Key::new(&key.namespace, name)));
        let current_gpu = first.as_ref().and_then(|(_, containers)| {
            let container = containers.first()?;
            self.offers(&container.entry.node).find(|(gpu, _)| gpu.index == container.gpu_index)
        });
        // Only a pod tells which of the share's `containers` are init containers, which take no room of their own.
        let example = first.map(|(pod, _)| pod).filter(|pod| pod.share.spec.containers == spec.containers);
        let policy = self.namespaces.get(&key.namespace).map(|namespace| &namespace.policy);
        Some(self.capacity.room(RoomInput {
            share: key,
            spec,
            containers: example.map_or(spec.containers.len().max(1) as u32, |pod| pod.containers),
            current_gpu,
            quota: policy.and_then(NamespacePolicy::memory_quota),
            max_isolated_gpus: policy.and_then(NamespacePolicy::max_isolated_gpus).or(self.max_isolated_gpus),
        }))
    }

    /// The node's GPUs, each with whether the node is schedulable.
    fn offers(&self, node: &str) -> impl Iterator<Item = (&GpuOffer, bool)> {
        let is_schedulable = !self.unschedulable_nodes.contains(node);
        self.nodes.get(node).into_iter().flat_map(|node| &node.offers).map(move |gpu| (gpu, is_schedulable))
    }

    /// The list also changes as time passes, so a share that has any stays dirty.
    fn blocked_workloads(&mut self, key: &Key, room: &Room, now: Timestamp) -> Vec<BlockedWorkload> {
        let (Some(namespace), Some(ShareEntry { share: Some(share), stuck_since, .. })) =
            (self.namespaces.get(&key.namespace), self.shares.get_mut(key))
        else {
            return Vec::new();
        };
        let has_stuck = |list: &[BlockedWorkload]| {
            list.iter().any(|workload| workload.reason.parse() == Ok(WorkloadReason::RolloutStuck))
        };
        let input =
            RefusalInput { name: &key.name, share, policy: &namespace.policy, index: &namespace.workloads, now };
        let blocked = blocked::list(input, room, true);
        if !blocked.is_empty() {
            self.dirty.insert(key.clone());
        }
        *stuck_since = has_stuck(&blocked).then(|| stuck_since.unwrap_or(now));
        let is_early = stuck_since.is_some_and(|since| now < since + STUCK_AFTER);
        if is_early && !has_stuck(&share.status.blocked_workloads) {
            blocked::list(input, room, false)
        } else {
            blocked
        }
    }

    fn status_input<'a>(
        &'a self,
        namespace: &str,
        entry: &'a ShareEntry,
        share: &'a StoredShare,
        blocked: Vec<BlockedWorkload>,
    ) -> StatusInput<'a> {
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
            room: &entry.room,
            blocked,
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
        let is_blocked = containers.iter().any(|container| container.blocked.is_some());
        let is_waiting = pod.waiting.is_some() || containers.is_empty() || is_blocked;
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

    /// Marks every share of the namespace dirty.
    fn mark_namespace(&mut self, name: &str) {
        let shares = self.shares.range(Key::new(name, "")..).map(|(key, _)| key);
        self.dirty.extend(shares.take_while(|key| key.namespace == name).cloned());
    }

    /// Changes a namespace's entry, and drops it if nothing is left in it.
    fn edit_namespace<T>(&mut self, name: &str, edit: impl FnOnce(&mut NamespaceEntry) -> T) {
        let entry = self.namespaces.entry(name.into()).or_default();
        edit(entry);
        if entry.workloads.is_empty() && entry.policy == NamespacePolicy::default() {
            self.namespaces.remove(name);
        }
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
        if std::mem::take(&mut self.capacity_changed) {
            self.capacity = Capacity::of(self.nodes.keys().flat_map(|node| self.offers(node)));
            for (key, entry) in &self.shares {
                if self.room(key, entry).is_some_and(|room| room != entry.room) {
                    self.dirty.insert(key.clone());
                }
            }
        }
        self.dirty.extend(self.pacing.release().filter(|key| self.shares.contains_key(key)));
        self.dirty.drain().collect()
    }
}
