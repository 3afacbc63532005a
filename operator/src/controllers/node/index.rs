//! The node controller's index. It takes changes to pods, Nodes, GpuNodes and the DaemonSets' ControllerRevisions. It
//! returns the nodes that need a reconcile, and the actions for each.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use gpushare_api::{
    GpuNode,
    names::{
        COMPONENT_LABEL, DRIVER_CLIENT_LABEL, ENABLED_LABEL, KEEPER_LABEL, MEMORY_RESOURCE, MODEL_LABEL_PREFIX,
        SIDECAR_RESOURCE,
    },
    pod,
};
use k8s_openapi::api::{apps::v1::ControllerRevision, core::v1::Pod};
use kube::{ResourceExt, core::ObjectMeta};

use super::{
    actions::{self, ClusterFacts, NodeAction},
    eviction::{AffectedPod, FailedCount},
    facts::{DaemonPod, GpuNodeFacts, NodeFacts, NodeLabels, PodRole},
    keeper::{Revisions, Rollout},
    settings::NodeSettings,
};
use crate::{controllers::runner::Index, watch::Key};

/// The values of [`COMPONENT_LABEL`] on the two DaemonSets' pods and revisions.
pub const KEEPER_COMPONENT: &str = "keeper";
pub const PLUGIN_COMPONENT: &str = "plugin";
const REVISION_LABEL: &str = "controller-revision-hash";
/// Helm changes the two DaemonSets one after the other. Meanwhile every plugin would look up to date.
const REVISION_SETTLE_TIME: Duration = Duration::from_secs(3);

pub struct NodeIndex {
    /// The namespace that gpushare is installed in.
    namespace: String,
    whole_gpu_resource: String,
    settings: NodeSettings,
    nodes: HashMap<Key, NodeFacts>,
    node_of: HashMap<Key, Key>,
    /// By name, each with its component, number and hash. A rollback gives an old one the highest number.
    revisions: HashMap<String, (String, i64, String)>,
    revisions_changed: Instant,
    /// As of the last [`Index::take_dirty`], less the budget that has been used since.
    cluster: ClusterFacts,
    /// The actions that each node needed then.
    planned: HashMap<Key, Vec<NodeAction>>,
    dirty: HashSet<Key>,
}

/// Whether the pod has, or may yet start, a process that depends on its node's keeper.
pub fn is_mps_client(pod: &Pod) -> bool {
    !pod::has_ended(pod) && pod::requests(pod, MEMORY_RESOURCE).next().is_some()
}

pub fn is_running(pod: &Pod) -> bool {
    let mut statuses = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    statuses.any(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()))
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// The node that a DaemonSet has made the pod for. One that cannot be scheduled there must be replaced too.
fn target_node(pod: &Pod) -> Option<&String> {
    let affinity = pod.spec.as_ref()?.affinity.as_ref()?.node_affinity.as_ref()?;
    let terms = &affinity.required_during_scheduling_ignored_during_execution.as_ref()?.node_selector_terms;
    terms.first()?.match_fields.as_ref()?.iter().find(|field| field.key == "metadata.name")?.values.as_ref()?.first()
}

impl NodeIndex {
    pub fn new(namespace: &str, whole_gpu_resource: &str, settings: NodeSettings) -> Self {
        Self {
            namespace: namespace.into(),
            whole_gpu_resource: whole_gpu_resource.into(),
            settings,
            nodes: HashMap::new(),
            node_of: HashMap::new(),
            revisions: HashMap::new(),
            revisions_changed: Instant::now(),
            cluster: ClusterFacts::default(),
            planned: HashMap::new(),
            dirty: HashSet::new(),
        }
    }

    pub fn set_pod(&mut self, key: &Key, pod: Option<&Pod>) {
        let new = pod.and_then(|pod| {
            let role = self.role(pod)?;
            let is_daemon = matches!(role, PodRole::Keeper(_) | PodRole::Plugin(_));
            let node = pod.spec.as_ref()?.node_name.as_ref().or_else(|| target_node(pod).filter(|_| is_daemon))?;
            Some((role, Key::new("", node)))
        });
        // Removing a pod that stays would restart the node's timers.
        if let Some(old) = self.node_of.remove(key).filter(|old| new.as_ref().is_none_or(|(_, node)| node != old)) {
            self.edit(&old, |facts| drop(facts.pods.remove(key)));
        }
        if let Some((role, node)) = new {
            self.edit(&node, |facts| drop(facts.pods.insert(key.clone(), role)));
            self.node_of.insert(key.clone(), node);
        }
    }

    pub fn set_node(&mut self, key: &Key, metadata: Option<&ObjectMeta>) {
        let labels = metadata.map(|metadata| {
            let is_true =
                |label| metadata.labels.as_ref().and_then(|labels| labels.get(label)).is_some_and(|v| v == "true");
            let is_client = metadata.labels.as_ref().is_some_and(|labels| labels.contains_key(DRIVER_CLIENT_LABEL));
            let driver_paused = is_client && !is_true(DRIVER_CLIENT_LABEL);
            let models = metadata.labels.iter().flatten().filter(|(label, _)| label.starts_with(MODEL_LABEL_PREFIX));
            let models = models.map(|(label, count)| (label.clone(), count.clone())).collect();
            NodeLabels { enabled: is_true(ENABLED_LABEL), keeper: is_true(KEEPER_LABEL), driver_paused, models }
        });
        self.edit(key, |facts| facts.labels = labels);
    }

    pub fn set_gpu_node(&mut self, key: &Key, node: Option<&GpuNode>) {
        let gpu_node = node.and_then(|node| Some(GpuNodeFacts::of(&node.spec, node.status.as_ref()?)));
        self.edit(key, |facts| facts.gpu_node = gpu_node);
    }

    pub fn set_revision(&mut self, name: &str, revision: Option<&ControllerRevision>) {
        self.revisions.remove(name);
        let revision = revision.and_then(|found| {
            let label = |name| found.labels().get(name).cloned();
            Some((label(COMPONENT_LABEL)?, found.revision, label(REVISION_LABEL)?))
        });
        self.revisions.extend(revision.map(|revision| (name.to_owned(), revision)));
        (self.revisions_changed, self.cluster.rollout) = (Instant::now(), None);
        self.nodes.values_mut().for_each(|facts| facts.replacing = None);
    }

    /// The share pods of all nodes.
    pub fn mps_clients(&self) -> impl Iterator<Item = &Key> {
        let pods = self.nodes.values().flat_map(|facts| &facts.pods);
        pods.filter(|(_, role)| **role == PodRole::MpsClient).map(|(key, _)| key)
    }

    /// The caller must carry them out: a keeper's replacement counts against the budget from now on.
    pub(super) fn take_actions(&mut self, node: &Key, now: Instant) -> Vec<NodeAction> {
        let Some(facts) = self.nodes.get_mut(node) else { return Vec::new() };
        let actions = actions::decide(facts, &self.cluster, &self.settings, now);
        for action in &actions {
            if let (NodeAction::ReplaceKeeper { uid, .. }, Some(rollout)) = (action, &mut self.cluster.rollout)
                && facts.replacing.replace(uid.clone()).is_none()
            {
                rollout.budget_left = rollout.budget_left.saturating_sub(1);
            }
        }
        actions
    }

    pub(super) fn postpone(&mut self, node: &Key, affected: &AffectedPod, delay: Duration) {
        if let Some(facts) = self.nodes.get_mut(node) {
            facts.next_attempt.insert((affected.uid.clone(), affected.cause), Instant::now() + delay);
        }
    }

    pub(super) fn gpu_node(&self, node: &Key) -> Option<&GpuNodeFacts> {
        self.nodes.get(node)?.gpu_node.as_ref()
    }

    /// The GpuNodes of the enabled nodes.
    pub(super) fn gpu_nodes(&self) -> impl Iterator<Item = (&Key, &GpuNodeFacts)> {
        let enabled = self.nodes.iter().filter(|(_, facts)| facts.is_enabled());
        enabled.filter_map(|(key, facts)| Some((key, facts.gpu_node.as_ref()?)))
    }

    pub(super) fn is_eviction_paused(&self) -> bool {
        self.settings.eviction && FailedCount::of(self.nodes.values()).pauses_eviction(&self.settings)
    }

    /// Marks the nodes whose actions have changed through the passing of time or through other nodes.
    fn plan(&mut self, now: Instant) {
        let newest = |component| {
            let own = self.revisions.values().filter(|(of, ..)| of == component);
            own.max().map(|(.., hash)| hash.clone())
        };
        let has_settled = now - self.revisions_changed >= REVISION_SETTLE_TIME;
        let revisions = newest(KEEPER_COMPONENT).zip(newest(PLUGIN_COMPONENT)).filter(|_| has_settled);
        let rollout = revisions.map(|(keeper, plugin)| {
            Rollout::of(Revisions { keeper, plugin }, self.settings.max_unavailable, self.nodes.values(), now)
        });
        self.cluster = ClusterFacts { rollout, gpus: FailedCount::of(self.nodes.values()) };

        let before = std::mem::take(&mut self.planned);
        for (key, facts) in &self.nodes {
            let actions = actions::decide(facts, &self.cluster, &self.settings, now);
            if !actions.is_empty() {
                self.dirty.extend((before.get(key) != Some(&actions)).then(|| key.clone()));
                self.planned.insert(key.clone(), actions);
            }
        }
    }

    fn role(&self, pod: &Pod) -> Option<PodRole> {
        let uid = || pod.uid().unwrap_or_default();
        let is_terminating = pod.metadata.deletion_timestamp.is_some();
        let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
        let is_our_daemon = pod.metadata.namespace.as_ref() == Some(&self.namespace)
            && controller.is_some_and(|owner| owner.kind == "DaemonSet" && owner.name.starts_with("gpushare-"));
        let daemon = || DaemonPod {
            uid: uid(),
            revision: pod.labels().get(REVISION_LABEL).cloned().unwrap_or_default(),
            is_running: is_running(pod),
            is_ready: is_ready(pod),
            is_terminating,
        };
        match pod.labels().get(COMPONENT_LABEL).filter(|_| is_our_daemon).map(String::as_str) {
            Some(KEEPER_COMPONENT) => Some(PodRole::Keeper(daemon())),
            Some(PLUGIN_COMPONENT) => Some(PodRole::Plugin(daemon())),
            _ if is_mps_client(pod) => Some(PodRole::MpsClient),
            _ => (controller.is_some() && !is_terminating && self.was_rejected(pod))
                .then(|| PodRole::Rejected { uid: uid() }),
        }
    }

    fn was_rejected(&self, pod: &Pod) -> bool {
        let ours = [MEMORY_RESOURCE, SIDECAR_RESOURCE, &self.whole_gpu_resource];
        match pod.status.as_ref().and_then(|status| status.reason.as_deref()).filter(|_| pod::has_ended(pod)) {
            Some("UnexpectedAdmissionError") => {
                ours.iter().any(|resource| pod::requests(pod, resource).next().is_some())
            }
            Some(reason) => reason.strip_prefix("OutOf").is_some_and(|resource| ours.contains(&resource)),
            None => false,
        }
    }

    fn edit(&mut self, node: &Key, edit: impl FnOnce(&mut NodeFacts)) {
        let facts = self.nodes.entry(node.clone()).or_default();
        edit(facts);
        facts.observe(Instant::now());
        if *facts == NodeFacts::default() {
            self.nodes.remove(node);
            self.dirty.remove(node);
        } else {
            self.dirty.insert(node.clone());
        }
    }
}

impl Index for NodeIndex {
    fn keys(&self) -> impl ExactSizeIterator<Item = &Key> {
        self.nodes.keys()
    }

    fn contains(&self, key: &Key) -> bool {
        self.nodes.contains_key(key)
    }

    fn take_dirty(&mut self) -> Vec<Key> {
        self.plan(Instant::now());
        self.dirty.drain().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::fixtures::{SETTINGS, clock, node, running},
        *,
    };

    #[test]
    fn of_many_idle_nodes_only_the_budget_loses_its_keepers_before_the_watch_shows_it() {
        let mut index = NodeIndex::new("gpushare-system", "whole", SETTINGS);
        let (at, keys) = (clock(), Vec::from_iter((0..20).map(|n| Key::new("", n.to_string()))));
        for key in &keys {
            index.nodes.insert(key.clone(), node(&[PodRole::Plugin(running("new")), PodRole::Keeper(running("old"))]));
        }
        for component in [KEEPER_COMPONENT, PLUGIN_COMPONENT] {
            index.revisions.insert(component.into(), (component.into(), 2, "new".into()));
        }
        let mut replaced_at = |second| {
            index.plan(at(second));
            let is_replacement = |action: &NodeAction| matches!(action, NodeAction::ReplaceKeeper { .. });
            Vec::from_iter(keys.iter().filter(|key| index.take_actions(key, at(second)).iter().any(is_replacement)))
        };
        assert!(replaced_at(1).is_empty(), "Helm may not have changed the other DaemonSet yet");
        assert_eq!(replaced_at(5), [&keys[0], &keys[1]]);
        assert_eq!(replaced_at(60), [&keys[0], &keys[1]]);
    }
}
