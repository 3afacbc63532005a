//! Gathers each node's [`Facts`] from the watches, and remembers which nodes have changed.

use std::collections::{HashMap, HashSet};

use gpushare_api::{
    GpuNode, condition,
    names::{ENABLED_LABEL, KEEPER_LABEL, MEMORY_RESOURCE, SIDECAR_RESOURCE},
    node::KEEPER_UP_TO_DATE,
    pod,
};
use k8s_openapi::api::{apps::v1::ControllerRevision, core::v1::Pod};
use kube::{ResourceExt, core::ObjectMeta};

use super::{
    COMPONENT_LABEL, KEEPER,
    plan::{self, Chore, Facts, Labels, Report, Role},
};
use crate::watch::Key;

const REVISION_LABEL: &str = "controller-revision-hash";

#[derive(Default)]
pub struct Fleet {
    /// The release's.
    namespace: String,
    whole_gpu_resource: String,
    nodes: HashMap<String, Facts>,
    node_of: HashMap<Key, String>,
    /// The keeper's revisions by name, each with its number and hash. A rollback gives an old one the highest number.
    revisions: HashMap<String, (i64, String)>,
    changed: HashSet<String>,
}

/// Whether the pod has, or may yet start, a process that depends on its node's keeper.
pub fn is_client(pod: &Pod) -> bool {
    !pod::has_ended(pod) && pod::requests(pod, MEMORY_RESOURCE).next().is_some()
}

impl Fleet {
    pub fn new(namespace: &str, whole_gpu_resource: &str) -> Self {
        Self { namespace: namespace.into(), whole_gpu_resource: whole_gpu_resource.into(), ..Self::default() }
    }

    pub fn set_pod(&mut self, key: &Key, pod: Option<&Pod>) {
        if let Some(node) = self.node_of.remove(key) {
            self.edit(&node, |facts| drop(facts.pods.remove(key)));
        }
        if let Some((role, node)) = pod.and_then(|pod| Some((self.role(pod)?, pod.spec.as_ref()?.node_name.as_ref()?)))
        {
            self.edit(node, |facts| drop(facts.pods.insert(key.clone(), role)));
            self.node_of.insert(key.clone(), node.clone());
        }
    }

    pub fn set_node(&mut self, name: &str, metadata: Option<&ObjectMeta>) {
        let labels = metadata.map(|metadata| {
            let is_true =
                |label| metadata.labels.as_ref().and_then(|labels| labels.get(label)).is_some_and(|v| v == "true");
            Labels { enabled: is_true(ENABLED_LABEL), keeper: is_true(KEEPER_LABEL) }
        });
        self.edit(name, |facts| facts.labels = labels);
    }

    pub fn set_gpu_node(&mut self, name: &str, node: Option<&GpuNode>) {
        let report = node.and_then(|node| node.status.as_ref()).map(|status| Report {
            keeper_up_to_date: condition::find(&status.conditions, KEEPER_UP_TO_DATE).cloned(),
        });
        self.edit(name, |facts| facts.report = report);
    }

    pub fn set_revision(&mut self, name: &str, revision: Option<&ControllerRevision>) {
        self.revisions.remove(name);
        let revision = revision.and_then(|found| Some((found.revision, found.labels().get(REVISION_LABEL)?.clone())));
        self.revisions.extend(revision.map(|revision| (name.to_owned(), revision)));
        self.look_at_all_again();
    }

    /// The share pods that are on a node.
    pub fn clients(&self) -> impl Iterator<Item = &Key> {
        let pods = self.nodes.values().flat_map(|facts| &facts.pods);
        pods.filter(|(_, role)| **role == Role::Client).map(|(key, _)| key)
    }

    pub(super) fn take_changed(&mut self) -> HashSet<String> {
        std::mem::take(&mut self.changed)
    }

    pub(super) fn look_again(&mut self, node: &str) {
        self.edit(node, |_| {});
    }

    pub(super) fn look_at_all_again(&mut self) {
        self.changed.extend(self.nodes.keys().cloned());
    }

    pub(super) fn chores(&self, node: &str) -> Vec<Chore> {
        let newest = self.revisions.values().max().map(|(_, hash)| hash.as_str());
        self.nodes.get(node).map(|facts| plan::chores(facts, newest)).unwrap_or_default()
    }

    pub(super) fn report(&self, node: &str) -> Option<Report> {
        self.nodes.get(node)?.report.clone()
    }

    fn role(&self, pod: &Pod) -> Option<Role> {
        let uid = || pod.uid().unwrap_or_default();
        let is_leaving = pod.metadata.deletion_timestamp.is_some();
        let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
        let is_our_daemon = pod.metadata.namespace.as_ref() == Some(&self.namespace)
            && controller.is_some_and(|owner| owner.kind == "DaemonSet" && owner.name.starts_with("gpushare-"));
        match pod.labels().get(COMPONENT_LABEL).filter(|_| is_our_daemon).map(String::as_str) {
            Some(KEEPER) => {
                Some(Role::Keeper { uid: uid(), revision: pod.labels().get(REVISION_LABEL)?.clone(), is_leaving })
            }
            Some("plugin") => Some(Role::Plugin),
            _ if is_client(pod) => Some(Role::Client),
            _ => (controller.is_some() && !is_leaving && self.was_rejected(pod)).then(|| Role::Rejected { uid: uid() }),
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

    fn edit(&mut self, node: &str, edit: impl FnOnce(&mut Facts)) {
        let facts = self.nodes.entry(node.into()).or_default();
        edit(facts);
        if *facts == Facts::default() {
            self.nodes.remove(node);
            self.changed.remove(node);
        } else {
            self.changed.insert(node.into());
        }
    }
}
