//! The node controller's index. It takes changes to pods, Nodes, GpuNodes and the keeper's ControllerRevisions. It
//! returns the nodes that need a reconcile, and the actions for each.

use std::collections::{HashMap, HashSet};

use gpushare_api::{
    GpuNode, condition,
    names::{COMPONENT_LABEL, ENABLED_LABEL, KEEPER_LABEL, MEMORY_RESOURCE, SIDECAR_RESOURCE},
    node::KEEPER_UP_TO_DATE,
    pod,
};
use k8s_openapi::{
    api::{apps::v1::ControllerRevision, core::v1::Pod},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{ResourceExt, core::ObjectMeta};

use super::actions::{self, GpuNodeFacts, NodeAction, NodeFacts, NodeLabels, PodRole};
use crate::{controllers::runner::Index, watch::Key};

/// The keeper pods' value of [`COMPONENT_LABEL`].
pub const KEEPER_COMPONENT: &str = "keeper";
const REVISION_LABEL: &str = "controller-revision-hash";

#[derive(Default)]
pub struct NodeIndex {
    /// The namespace that gpushare is installed in.
    namespace: String,
    whole_gpu_resource: String,
    nodes: HashMap<Key, NodeFacts>,
    node_of: HashMap<Key, Key>,
    /// The keeper's revisions by name, each with its number and hash. A rollback gives an old one the highest number.
    revisions: HashMap<String, (i64, String)>,
    dirty: HashSet<Key>,
}

/// Whether the pod has, or may yet start, a process that depends on its node's keeper.
pub fn is_mps_client(pod: &Pod) -> bool {
    !pod::has_ended(pod) && pod::requests(pod, MEMORY_RESOURCE).next().is_some()
}

impl NodeIndex {
    pub fn new(namespace: &str, whole_gpu_resource: &str) -> Self {
        Self { namespace: namespace.into(), whole_gpu_resource: whole_gpu_resource.into(), ..Self::default() }
    }

    pub fn set_pod(&mut self, key: &Key, pod: Option<&Pod>) {
        if let Some(node) = self.node_of.remove(key) {
            self.edit(&node, |facts| drop(facts.pods.remove(key)));
        }
        if let Some((role, node)) = pod.and_then(|pod| Some((self.role(pod)?, pod.spec.as_ref()?.node_name.as_ref()?)))
        {
            let node = Key::new("", node);
            self.edit(&node, |facts| drop(facts.pods.insert(key.clone(), role)));
            self.node_of.insert(key.clone(), node);
        }
    }

    pub fn set_node(&mut self, key: &Key, metadata: Option<&ObjectMeta>) {
        let labels = metadata.map(|metadata| {
            let is_true =
                |label| metadata.labels.as_ref().and_then(|labels| labels.get(label)).is_some_and(|v| v == "true");
            NodeLabels { enabled: is_true(ENABLED_LABEL), keeper: is_true(KEEPER_LABEL) }
        });
        self.edit(key, |facts| facts.labels = labels);
    }

    pub fn set_gpu_node(&mut self, key: &Key, node: Option<&GpuNode>) {
        let gpu_node = node.and_then(|node| node.status.as_ref()).map(|status| GpuNodeFacts {
            keeper_up_to_date: condition::find(&status.conditions, KEEPER_UP_TO_DATE).cloned(),
        });
        self.edit(key, |facts| facts.gpu_node = gpu_node);
    }

    pub fn set_revision(&mut self, name: &str, revision: Option<&ControllerRevision>) {
        self.revisions.remove(name);
        let revision = revision.and_then(|found| Some((found.revision, found.labels().get(REVISION_LABEL)?.clone())));
        self.revisions.extend(revision.map(|revision| (name.to_owned(), revision)));
        self.dirty.extend(self.nodes.keys().cloned());
    }

    /// The share pods of all nodes.
    pub fn mps_clients(&self) -> impl Iterator<Item = &Key> {
        let pods = self.nodes.values().flat_map(|facts| &facts.pods);
        pods.filter(|(_, role)| **role == PodRole::MpsClient).map(|(key, _)| key)
    }

    pub(super) fn actions(&self, node: &Key) -> Vec<NodeAction> {
        let newest = self.revisions.values().max().map(|(_, hash)| hash.as_str());
        self.nodes.get(node).map(|facts| actions::decide(facts, newest)).unwrap_or_default()
    }

    pub(super) fn keeper_condition(&self, node: &Key) -> Option<&Condition> {
        self.nodes.get(node)?.gpu_node.as_ref()?.keeper_up_to_date.as_ref()
    }

    fn role(&self, pod: &Pod) -> Option<PodRole> {
        let uid = || pod.uid().unwrap_or_default();
        let is_terminating = pod.metadata.deletion_timestamp.is_some();
        let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
        let is_our_daemon = pod.metadata.namespace.as_ref() == Some(&self.namespace)
            && controller.is_some_and(|owner| owner.kind == "DaemonSet" && owner.name.starts_with("gpushare-"));
        match pod.labels().get(COMPONENT_LABEL).filter(|_| is_our_daemon).map(String::as_str) {
            Some(KEEPER_COMPONENT) => Some(PodRole::Keeper {
                uid: uid(),
                revision: pod.labels().get(REVISION_LABEL)?.clone(),
                is_terminating,
            }),
            Some("plugin") => Some(PodRole::Plugin),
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
        self.dirty.drain().collect()
    }
}
