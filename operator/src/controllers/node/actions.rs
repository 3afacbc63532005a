//! Decides which [`NodeAction`]s one node needs, from its [`NodeFacts`].
//!
//! Stopping a keeper breaks every MPS client on its node, so wherever the facts leave doubt the keeper stays.

use std::collections::BTreeMap;

use gpushare_api::{condition::Verdict, names::DRAIN_FLAGS, reason::KeeperReason};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use crate::watch::Key;

/// Why a pod matters to its node.
#[derive(Clone, Debug, PartialEq)]
pub enum PodRole {
    /// It requests GPU memory and has not finished.
    MpsClient,
    Plugin,
    Keeper {
        uid: String,
        revision: String,
        is_terminating: bool,
    },
    /// The kubelet rejected it for lack of a GPU, and its controller creates a replacement.
    Rejected {
        uid: String,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeLabels {
    pub enabled: bool,
    pub keeper: bool,
}

/// From the node's GpuNode.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuNodeFacts {
    pub keeper_up_to_date: Option<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeFacts {
    /// None if there is no such Node.
    pub labels: Option<NodeLabels>,
    pub gpu_node: Option<GpuNodeFacts>,
    pub pods: BTreeMap<Key, PodRole>,
}

#[derive(Debug, PartialEq)]
pub enum NodeAction {
    /// Sets the keeper's label.
    LabelNode,
    /// Deletes the GpuNode and removes the keeper's label.
    ReleaseNode,
    ReplaceKeeper {
        pod: Key,
        uid: String,
    },
    /// Writes the GpuNode's condition `KeeperUpToDate`.
    ReportKeeper(Verdict),
    ClearRejectedPod {
        pod: Key,
        uid: String,
    },
}

impl NodeAction {
    /// The value of the metric's label `chore`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::LabelNode => "LabelNode",
            Self::ReleaseNode => "ReleaseNode",
            Self::ReplaceKeeper { .. } => "ReplaceKeeper",
            Self::ReportKeeper(_) => "ReportKeeper",
            Self::ClearRejectedPod { .. } => "ClearRejectedPod",
        }
    }
}

/// `newest` is the revision of the keeper that the installed chart describes.
pub fn decide(facts: &NodeFacts, newest: Option<&str>) -> Vec<NodeAction> {
    let Some(labels) = &facts.labels else { return Vec::new() };
    let roles = || facts.pods.values();
    let has_clients = roles().any(|role| *role == PodRole::MpsClient);
    let has_keeper = roles().any(|role| matches!(role, PodRole::Keeper { .. }));
    let mut actions = Vec::new();

    // A share pod keeps an existing keeper on its node, but never brings one there. Otherwise any user could put a
    // privileged pod on any node with `nodeName`.
    if !labels.keeper && (labels.enabled || (has_clients && has_keeper)) {
        actions.push(NodeAction::LabelNode);
    }
    // The device plugin must be gone first, or it would create its GpuNode again.
    if labels.keeper && !labels.enabled && !has_clients && !roles().any(|role| *role == PodRole::Plugin) {
        return vec![NodeAction::ReleaseNode];
    }
    for (pod, role) in &facts.pods {
        match (role, newest) {
            (PodRole::Rejected { uid }, _) if labels.enabled || labels.keeper => {
                actions.push(NodeAction::ClearRejectedPod { pod: pod.clone(), uid: uid.clone() });
            }
            (PodRole::Keeper { uid, revision, is_terminating: false }, Some(newest)) => {
                let verdict = keeper_verdict(revision == newest, has_clients);
                let replace = (!verdict.holds && !has_clients)
                    .then(|| NodeAction::ReplaceKeeper { pod: pod.clone(), uid: uid.clone() });
                if facts
                    .gpu_node
                    .as_ref()
                    .is_some_and(|gpu_node| !is_reported(gpu_node.keeper_up_to_date.as_ref(), &verdict))
                {
                    actions.push(NodeAction::ReportKeeper(verdict));
                }
                actions.extend(replace);
            }
            _ => {}
        }
    }
    actions
}

fn keeper_verdict(is_newest: bool, is_busy: bool) -> Verdict {
    match (is_newest, is_busy) {
        (true, _) => Verdict::yes(KeeperReason::UpToDate, "the keeper is the one that the installed chart describes"),
        (false, false) => Verdict::no(KeeperReason::Replacing, "the keeper is being replaced"),
        (false, true) => Verdict::no(
            KeeperReason::WaitingForPods,
            format!(
                "replacing the keeper would break every GPU process on the node, so it is waiting until the node has \
                 no share pods: to have it now, run `kubectl drain {DRAIN_FLAGS}` on the node"
            ),
        ),
    }
}

fn is_reported(condition: Option<&Condition>, verdict: &Verdict) -> bool {
    condition.is_some_and(|condition| condition.reason == verdict.reason && condition.message == verdict.message)
}

#[cfg(test)]
mod tests {
    use gpushare_api::node::KEEPER_UP_TO_DATE;
    use k8s_openapi::jiff::Timestamp;

    use super::*;

    fn keeper(revision: &str) -> PodRole {
        PodRole::Keeper { uid: "uid".into(), revision: revision.into(), is_terminating: false }
    }

    fn node(enabled: bool, keeper: bool, roles: &[PodRole]) -> NodeFacts {
        let pods = roles.iter().enumerate().map(|(index, role)| (Key::new("ns", index.to_string()), role.clone()));
        NodeFacts { labels: Some(NodeLabels { enabled, keeper }), gpu_node: None, pods: pods.collect() }
    }

    fn reported(facts: NodeFacts) -> NodeFacts {
        let condition = keeper_verdict(true, false).into_condition(KEEPER_UP_TO_DATE, &[], Timestamp::UNIX_EPOCH);
        NodeFacts { gpu_node: Some(GpuNodeFacts { keeper_up_to_date: Some(condition) }), ..facts }
    }

    fn names(facts: &NodeFacts) -> Vec<&'static str> {
        let name = |action: &NodeAction| {
            if let NodeAction::ReportKeeper(verdict) = action { verdict.reason } else { action.name() }
        };
        decide(facts, Some("new")).iter().map(name).collect()
    }

    #[test]
    fn the_keepers_label_lasts_from_enabling_until_the_last_client_has_left() {
        assert_eq!(names(&node(true, false, &[])), ["LabelNode"]);
        assert_eq!(names(&node(false, false, &[PodRole::MpsClient, keeper("new")])), ["LabelNode"]);
        assert_eq!(names(&node(false, true, &[keeper("new")])), ["ReleaseNode"]);
        for settled in [
            node(true, true, &[]),
            node(false, true, &[PodRole::MpsClient]),
            node(false, true, &[PodRole::Plugin]),
            node(false, false, &[PodRole::MpsClient]),
            node(false, false, &[]),
        ] {
            assert_eq!(names(&settled), [""; 0], "{settled:?}");
        }
    }

    #[test]
    fn an_outdated_keeper_is_replaced_only_on_an_idle_node() {
        let idle = || node(true, true, &[keeper("old")]);
        assert_eq!(names(&reported(idle())), ["Replacing", "ReplaceKeeper"]);
        assert_eq!(names(&reported(node(true, true, &[keeper("old"), PodRole::MpsClient]))), ["WaitingForPods"]);
        assert_eq!(names(&reported(node(true, true, &[keeper("new")]))), [""; 0]);
        assert_eq!(decide(&idle(), None), []);
    }

    #[test]
    fn rejected_pods_are_cleared_from_our_nodes_only() {
        let rejected = [PodRole::Rejected { uid: "uid".into() }];
        assert_eq!(names(&node(true, true, &rejected)), ["ClearRejectedPod"]);
        assert_eq!(names(&node(false, false, &rejected)), [""; 0]);
    }
}
