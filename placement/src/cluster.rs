//! What is allocated on every GPU of the cluster.
//!
//! It takes pods, Nodes, GpuNodes, Namespaces and ResourceQuotas, one change at a time, and the reservations of the binds that are
//! under way. It answers whether, and on which GPUs, a pod fits on a node.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use gpushare_api::{
    GpuNode,
    key::Key,
    names::{MAX_ISOLATED_GPUS_LABEL, WHOLE_RESOURCE},
    plan::Plan,
};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, ResourceQuota};
use kube::ResourceExt;

use crate::{
    defrag::hosts::Hosts,
    fit_error::FitError,
    gpu_capacity::{Demand, FitInput},
    node_capacity::{Fit, NodeCapacity},
    node_info::{GpuInventory, NodeAllocatable, NodeInfo},
    pod_info::{PodInfo, Stage},
    request::GpuRequest,
};

#[derive(clap::Args, Clone, Debug)]
#[group(skip)]
pub struct PlacementSettings {
    /// The resource under which whole GPUs are offered.
    #[arg(long, default_value = WHOLE_RESOURCE)]
    pub whole_gpu_resource: String,
    /// The most GPUs that a namespace's shares may occupy with isolation, unless its label says otherwise. Left out: any.
    #[arg(long)]
    pub max_isolated_gpus: Option<u32>,
}

impl Default for PlacementSettings {
    fn default() -> Self {
        Self { whole_gpu_resource: WHOLE_RESOURCE.into(), max_isolated_gpus: None }
    }
}

#[derive(Debug, Default)]
pub struct ClusterState {
    settings: PlacementSettings,
    pods: HashMap<Key, Arc<PodInfo>>,
    node_infos: HashMap<String, NodeInfo>,
    /// By namespace, and then by the name of the ResourceQuota that has the label. The Namespace's own has no name.
    isolation_limits: HashMap<String, BTreeMap<Option<String>, u32>>,
    counts: ClusterCounts,
    hosts: Hosts,
    revision: u64,
    /// The name of each node, by the [`NodeInfo::revision`] at which it last changed.
    edited: BTreeMap<u64, String>,
}

/// The counts that span nodes.
#[derive(Debug, Default)]
struct ClusterCounts {
    /// For each share with `placement: SameGpu`, the number of its pods on each GPU.
    pinned_gpus: HashMap<Arc<str>, BTreeMap<Arc<str>, u32>>,
    /// For each namespace, the number of GPUs that its isolated shares occupy.
    isolated: HashMap<String, u32>,
}

impl ClusterCounts {
    /// Adds a node's pods to the counts (`step` is 1), or takes them out (-1).
    fn count(&mut self, capacity: &NodeCapacity, step: i32) {
        for gpu in &capacity.gpus {
            let pods = || {
                gpu.assignments.iter().filter(|assignment| assignment.gib.is_some()).map(|assignment| &assignment.pod)
            };
            // Isolation takes nothing from others on a GPU that is reserved for its namespace.
            if let Some(owner) = gpu.isolated_by.as_ref().filter(|owner| !gpu.is_reserved_for(&owner.request)) {
                let count = self.isolated.entry(owner.request.namespace.clone()).or_default();
                *count = count.saturating_add_signed(step);
                if *count == 0 {
                    self.isolated.remove(&owner.request.namespace);
                }
            }
            for share in
                pods().filter(|g| g.request.same_gpu && !g.terminating).filter_map(|g| g.request.share.as_ref())
            {
                let gpus = self.pinned_gpus.entry(share.clone()).or_default();
                let count = gpus.entry(gpu.uuid.clone()).or_default();
                *count = count.saturating_add_signed(step);
                gpus.retain(|_, count| *count > 0);
                if gpus.is_empty() {
                    self.pinned_gpus.remove(share);
                }
            }
        }
    }
}

/// Changes from the watches. `None` stands for an object that is gone.
impl ClusterState {
    pub fn new(settings: PlacementSettings) -> Self {
        Self { settings, ..Self::default() }
    }

    pub fn set_node(&mut self, name: &str, node: Option<&Node>) {
        self.hosts.set_node(name, node);
        let allocatable =
            node.map(|node| NodeAllocatable::of(node, &self.settings.whole_gpu_resource)).unwrap_or_default();
        if self.node_infos.get(name).map_or(&NodeAllocatable::default(), |node_info| &node_info.allocatable)
            != &allocatable
        {
            self.edit(name, |node_info| node_info.allocatable = allocatable);
        }
    }

    pub fn set_gpu_node(&mut self, name: &str, node: Option<&GpuNode>) {
        let inventory = node.map(GpuInventory::of).unwrap_or_default();
        if self.node_infos.get(name).is_none_or(|node_info| node_info.inventory != inventory) {
            self.edit(name, |node_info| node_info.inventory = inventory);
        }
    }

    pub fn set_namespace(&mut self, name: &str, namespace: Option<&Namespace>) {
        self.set_isolation_limit(name, None, namespace.map(ResourceExt::labels));
    }

    pub fn set_quota(&mut self, key: &Key, quota: Option<&ResourceQuota>) {
        self.set_isolation_limit(&key.namespace, Some(key.name.clone()), quota.map(ResourceExt::labels));
    }

    /// A limit that is not a whole number counts as 0, since whoever set the label meant to limit isolation.
    fn set_isolation_limit(
        &mut self,
        namespace: &str,
        quota: Option<String>,
        labels: Option<&BTreeMap<String, String>>,
    ) {
        let limits = self.isolation_limits.entry(namespace.into()).or_default();
        match labels.and_then(|labels| labels.get(MAX_ISOLATED_GPUS_LABEL)) {
            Some(limit) => limits.insert(quota, limit.parse().unwrap_or(0)),
            None => limits.remove(&quota),
        };
        if limits.is_empty() {
            self.isolation_limits.remove(namespace);
        }
        self.revision += 1;
    }

    pub fn set_pod(&mut self, key: &Key, pod: Option<&Pod>) {
        self.hosts.set_pod(key, pod);
        let mut info = pod.and_then(|pod| PodInfo::of(pod, &self.settings.whole_gpu_resource));
        if let (Some(new), Some(old)) = (&mut info, self.pods.get(key))
            && (&new.uid, new.stage) == (&old.uid, Stage::Pending)
        {
            new.nomination_expired =
                old.nomination_expired && (&new.nominated, &new.held_gpus) == (&old.nominated, &old.held_gpus);
            // A reservation survives a change to the pod. A Binding in flight does not: it names the pod's resource
            // version, so it will fail.
            if old.stage == Stage::Reserved || (old.stage, old.version) == (Stage::Sent, new.version) {
                (new.stage, new.node, new.plan) = (old.stage, old.node.clone(), old.plan.clone());
            }
        }
        self.put(key, info);
    }

    fn put(&mut self, key: &Key, pod: Option<PodInfo>) {
        if self.pods.get(key).map(Arc::as_ref) == pod.as_ref() {
            return;
        }
        let pod = pod.map(Arc::new);
        let old = match &pod {
            Some(pod) => self.pods.insert(key.clone(), pod.clone()),
            None => self.pods.remove(key),
        };
        let node = pod.as_ref().and_then(|pod| pod.reserved_node());
        if let Some(former) = old.as_ref().and_then(|old| old.reserved_node()).filter(|former| Some(*former) != node) {
            self.edit(former, |node_info| drop(node_info.pods.remove(key)));
        }
        if let (Some(node), Some(pod)) = (node, &pod) {
            self.edit(node, |node_info| drop(node_info.pods.insert(key.clone(), pod.clone())));
        }
    }

    fn edit(&mut self, node: &str, change: impl FnOnce(&mut NodeInfo)) {
        let node_info = self.node_infos.entry(node.into()).or_default();
        self.counts.count(&node_info.capacity, -1);
        change(node_info);
        node_info.recompute();
        self.counts.count(&node_info.capacity, 1);
        self.revision += 1;
        self.edited.remove(&std::mem::replace(&mut node_info.revision, self.revision));
        if node_info.is_empty() {
            self.node_infos.remove(node);
        } else {
            self.edited.insert(self.revision, node.into());
        }
    }
}

/// Queries.
impl ClusterState {
    /// A number that grows whenever capacity may have changed.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn edited_after(&self, revision: u64) -> impl Iterator<Item = &String> {
        self.edited.range(revision + 1..).map(|(_, node)| node)
    }

    pub fn request_of(&self, pod: &Pod) -> GpuRequest {
        GpuRequest::of(pod, &self.settings.whole_gpu_resource)
    }

    pub fn pod(&self, key: &Key) -> Option<&Arc<PodInfo>> {
        self.pods.get(key)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Arc<PodInfo>> {
        self.pods.values()
    }

    pub fn node_info(&self, node: &str) -> Option<&NodeInfo> {
        self.node_infos.get(node)
    }

    pub fn hosts(&self) -> &Hosts {
        &self.hosts
    }

    pub fn nodes(&self) -> impl Iterator<Item = &String> {
        self.node_infos.keys()
    }

    pub fn nominated_pods(&self) -> impl Iterator<Item = &Arc<PodInfo>> {
        self.node_infos.values().flat_map(|node_info| &node_info.nominated_pods)
    }

    pub fn fit_input<'a>(&'a self, request: &'a GpuRequest) -> FitInput<'a> {
        self.fit_input_after(request, 0)
    }

    /// As it will be once the pod's namespace has isolated this many more GPUs.
    pub(crate) fn fit_input_after<'a>(&'a self, request: &'a GpuRequest, newly_isolated: u32) -> FitInput<'a> {
        let labelled = self.isolation_limits.get(&request.namespace).and_then(|limits| limits.values().min());
        let limit = labelled.copied().or(self.settings.max_isolated_gpus);
        let isolated = self.counts.isolated.get(&request.namespace).copied().unwrap_or(0) + newly_isolated;
        FitInput {
            request,
            pinned_gpus: request
                .share
                .as_ref()
                .filter(|_| request.same_gpu)
                .and_then(|share| self.counts.pinned_gpus.get(share)),
            may_isolate: limit.is_none_or(|limit| isolated < limit),
            may_take_over: limit.is_none_or(|limit| isolated <= limit),
        }
    }

    /// The node's capacity as this pod sees it: less what is reserved for other nominated pods of the same or a higher
    /// priority.
    pub fn capacity_for<'a>(&self, node_info: &'a NodeInfo, key: &Key, request: &GpuRequest) -> Cow<'a, NodeCapacity> {
        let mut capacity = Cow::Borrowed(&node_info.capacity);
        for nominated_pod in
            node_info.nominated_pods.iter().take_while(|n| n.key != *key && n.request.priority >= request.priority)
        {
            if let Some(held) = &nominated_pod.held_gpus {
                let gpus = capacity.to_mut().gpus.iter_mut();
                gpus.filter(|gpu| held.uuids.iter().any(|uuid| **uuid == *gpu.uuid))
                    .for_each(|gpu| gpu.hold_for(nominated_pod));
                continue;
            }
            let input = self.fit_input(&nominated_pod.request);
            if let Ok(fit) = capacity.fit(input).or_else(|_| capacity.without(|pod| pod.terminating).fit(input)) {
                capacity.to_mut().assign(nominated_pod, &fit);
            }
        }
        capacity
    }

    /// The pod's [`PodInfo::reserved_node`], and how it fits there.
    pub fn fit_on_reserved_node(&self, key: &Key, input: FitInput) -> Option<(&str, Result<Fit, FitError>)> {
        let node = self.pods.get(key)?.reserved_node()?;
        Some((node, self.fit(key, input, node)))
    }

    /// The GPUs that the pod would get on the node. There are none if another device plugin serves its request there.
    pub fn fit(&self, key: &Key, input: FitInput, node: &str) -> Result<Fit, FitError> {
        let node_info = self.node_infos.get(node);
        let renamed = self.settings.whole_gpu_resource != WHOLE_RESOURCE;
        // A node whose label gpushare.dev/enabled was removed still counts as ours until its GpuNode is gone.
        let foreign = || renamed && node_info.is_none_or(|node_info| node_info.capacity.gpus.is_empty());
        if input.request.gib == 0 && input.request.sidecars == 0 && (input.request.whole == 0 || foreign()) {
            return Ok(Fit { rank: (true, usize::MAX, 0, Demand::Empty, 0), ..Fit::default() });
        }
        let node_info = node_info.ok_or(FitError::NotEnabled)?;
        let capacity = self.capacity_for(node_info, key, input.request);
        capacity.fit(input).map_err(|error| {
            let nominated = node_info.nominated_pods.iter().any(|nominated_pod| nominated_pod.key == *key);
            if nominated && capacity.without(|pod| pod.terminating).fit(input).is_ok() {
                FitError::Preempting
            } else {
                error
            }
        })
    }
}

/// The steps of a bind: [`Self::reserve`], wait for [`Self::may_bind`], [`Self::mark_sent`]. [`Self::release`] undoes
/// them.
impl ClusterState {
    /// Chooses the pod's GPUs on the node and reserves them, in place of any earlier reservation. `None`: there is no
    /// such unbound pod.
    pub fn reserve(&mut self, key: &Key, node: &str) -> Option<Result<(), FitError>> {
        self.release(key);
        let pod = self.pods.get(key).filter(|pod| pod.stage == Stage::Pending)?.clone();
        Some(self.fit(key, self.fit_input(&pod.request), node).map(|fit| {
            let plan = self.node_infos.get(node).map(|node_info| node_info.capacity.plan(&fit)).unwrap_or_default();
            self.put(key, Some(PodInfo { stage: Stage::Reserved, node: Some(node.into()), plan, ..(*pod).clone() }));
        }))
    }

    /// Whether the reserved pod may be bound now, by [`NodeInfo::may_bind`].
    pub fn may_bind(&self, key: &Key) -> bool {
        let reserved = self.pods.get(key).filter(|pod| pod.stage == Stage::Reserved && !pod.plan.is_empty());
        reserved
            .is_none_or(|pod| pod.reserved_node().and_then(|node| self.node_info(node)).is_none_or(|b| b.may_bind(pod)))
    }

    /// Counts the reserved pod as bound, and returns it with the node and plan for its Binding.
    pub fn mark_sent(&mut self, key: &Key) -> Option<Arc<PodInfo>> {
        self.update_pod(key, |pod| {
            (pod.stage == Stage::Reserved).then(|| PodInfo { stage: Stage::Sent, ..pod.clone() })
        })
    }

    /// The compute limit for the pod's planned GPU, if the pod's limit depends on its GPU.
    pub fn compute_limit(&self, pod: &PodInfo) -> Option<u32> {
        let chip = self.node_info(pod.node.as_ref()?)?.chip(pod.plan.shared.as_ref()?)?;
        Some(chip.limit_for(pod.requested_compute_limit?))
    }

    /// Whether a pod of the same template has been shown to fault a GPU, on any node.
    pub fn is_quarantined(&self, pod: &PodInfo) -> bool {
        self.node_infos.values().any(|node_info| node_info.inventory.quarantined_templates.contains(&pod.template))
    }

    pub fn release(&mut self, key: &Key) {
        self.update_pod(key, |pod| {
            let unbound = matches!(pod.stage, Stage::Reserved | Stage::Sent);
            unbound.then(|| PodInfo { stage: Stage::Pending, node: None, plan: Plan::default(), ..pod.clone() })
        });
    }

    /// Stops or resumes reserving capacity for a nominated pod.
    pub fn set_nomination_expired(&mut self, key: &Key, nomination_expired: bool) {
        self.update_pod(key, |pod| Some(PodInfo { nomination_expired, ..pod.clone() }));
    }

    fn update_pod(&mut self, key: &Key, change: impl FnOnce(&PodInfo) -> Option<PodInfo>) -> Option<Arc<PodInfo>> {
        let pod = change(self.pods.get(key)?)?;
        self.put(key, Some(pod));
        self.pods.get(key).cloned()
    }
}
