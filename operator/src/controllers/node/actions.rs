//! Decides which [`NodeAction`]s one node needs, from its [`NodeFacts`] and the [`ClusterFacts`].

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use gpushare_api::{condition::Verdict, reason::KeeperReason};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::{
    eviction::{self, AffectedPod, Cause, FailedCount},
    facts::{NodeFacts, PodRole},
    keeper::Rollout,
    settings::NodeSettings,
};
use crate::watch::Key;

/// Longer than a plugin's restart, and than the kubelet takes to report a pod ready.
const PLUGIN_GRACE_PERIOD: Duration = Duration::from_secs(10);

/// What follows from all nodes together.
#[derive(Debug, Default)]
pub struct ClusterFacts {
    /// None while it is not certain which revisions the installed chart describes.
    pub rollout: Option<Rollout>,
    pub gpus: FailedCount,
}

#[derive(Clone, Debug, PartialEq)]
pub enum NodeAction {
    /// Sets the keeper's label.
    LabelNode,
    /// Changes the labels that name the node's GPU models. `None` removes one.
    LabelModels(BTreeMap<String, Option<String>>),
    /// Deletes the GpuNode, or only its status, and removes the keeper's label.
    ReleaseNode,
    /// Removes the keeper's label, so that the keeper leaves and the driver can be unloaded.
    ReleaseDriver,
    ReplaceKeeper {
        pod: Key,
        uid: String,
    },
    /// Writes the GpuNode's condition `KeeperUpToDate`.
    ReportKeeper(Verdict),
    /// Makes the GpuNode's condition `Ready` false.
    ReportPluginGone,
    ClearRejectedPod {
        pod: Key,
        uid: String,
    },
    /// Evicts the pod, or tells it why not.
    ClearGpu(AffectedPod),
}

impl NodeAction {
    /// The value of the metric's label `chore`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::LabelNode => "LabelNode",
            Self::LabelModels(_) => "LabelModels",
            Self::ReleaseNode => "ReleaseNode",
            Self::ReleaseDriver => "ReleaseDriver",
            Self::ReplaceKeeper { .. } => "ReplaceKeeper",
            Self::ReportKeeper(_) => "ReportKeeper",
            Self::ReportPluginGone => "ReportPluginGone",
            Self::ClearRejectedPod { .. } => "ClearRejectedPod",
            Self::ClearGpu(AffectedPod { cause: Cause::Drain, .. }) => "DrainGpu",
            Self::ClearGpu(_) => "ClearFailedGpu",
        }
    }
}

pub fn decide(facts: &NodeFacts, cluster: &ClusterFacts, settings: &NodeSettings, now: Instant) -> Vec<NodeAction> {
    let Some(labels) = &facts.labels else {
        // A GpuNode that an administrator created has no owner, so it outlives its Node. Its GPUs must not.
        let is_left_behind = facts.pods.is_empty() && facts.gpu_node.as_ref().is_some_and(|node| node.has_settings);
        return Vec::from_iter(is_left_behind.then_some(NodeAction::ReleaseNode));
    };
    let has_clients = facts.has_clients();
    let mut actions = Vec::new();

    // A share pod keeps an existing keeper on its node, but never brings one there. Otherwise any user could put a
    // privileged pod on any node with `nodeName`.
    if !labels.keeper
        && ((labels.enabled && !labels.driver_paused) || (has_clients && facts.keepers().next().is_some()))
    {
        actions.push(NodeAction::LabelNode);
    }
    actions.extend(model_changes(&labels.models, facts).map(NodeAction::LabelModels));
    if !labels.enabled && !labels.keeper {
        return actions;
    }
    // The device plugin must be gone first, or it would create its GpuNode again.
    if !labels.enabled && !has_clients && facts.plugins().next().is_none() {
        return vec![NodeAction::ReleaseNode];
    }
    if labels.keeper && labels.enabled && labels.driver_paused && !has_clients {
        return vec![NodeAction::ReleaseDriver];
    }
    if facts.stale_since.is_some_and(|since| now - since >= PLUGIN_GRACE_PERIOD) {
        actions.push(NodeAction::ReportPluginGone);
    }
    for (pod, role) in &facts.pods {
        match (role, &cluster.rollout) {
            (PodRole::Rejected { uid }, _) => {
                actions.push(NodeAction::ClearRejectedPod { pod: pod.clone(), uid: uid.clone() });
            }
            (PodRole::Keeper(keeper), Some(rollout)) if !keeper.is_terminating => {
                let verdict = rollout.verdict(facts, keeper);
                let replace = (verdict.reason.parse() == Ok(KeeperReason::Replacing))
                    .then(|| NodeAction::ReplaceKeeper { pod: pod.clone(), uid: keeper.uid.clone() });
                if facts.gpu_node.as_ref().is_some_and(|node| !is_reported(node.keeper_up_to_date.as_ref(), &verdict)) {
                    actions.push(NodeAction::ReportKeeper(verdict));
                }
                actions.extend(replace);
            }
            _ => {}
        }
    }
    actions.extend(eviction::due(facts, cluster.gpus, settings, now).into_iter().map(NodeAction::ClearGpu));
    actions
}

fn model_changes(present: &BTreeMap<String, String>, facts: &NodeFacts) -> Option<BTreeMap<String, Option<String>>> {
    let none = BTreeMap::new();
    let wanted = facts.gpu_node.as_ref().filter(|_| facts.is_enabled()).map_or(&none, |node| &node.model_labels);
    let labels = present.keys().chain(wanted.keys());
    (present != wanted).then(|| labels.map(|label| (label.clone(), wanted.get(label).cloned())).collect())
}

fn is_reported(condition: Option<&Condition>, verdict: &Verdict) -> bool {
    condition.is_some_and(|condition| condition.reason == verdict.reason && condition.message == verdict.message)
}

#[cfg(test)]
mod tests {
    use gpushare_api::node::KEEPER_UP_TO_DATE;
    use k8s_openapi::jiff::Timestamp;

    use super::{
        super::{
            facts::{
                DaemonPod, NodeLabels,
                PodRole::{Keeper, MpsClient, Plugin},
            },
            fixtures::{SETTINGS, clock, node, running},
            keeper::Revisions,
        },
        *,
    };

    fn labelled(enabled: bool, keeper: bool, roles: &[PodRole]) -> NodeFacts {
        NodeFacts {
            labels: Some(NodeLabels { enabled, keeper, ..NodeLabels::default() }),
            gpu_node: None,
            ..node(roles)
        }
    }

    /// The actions once the facts have held for `seconds`.
    fn names_after(seconds: u64, mut facts: NodeFacts) -> Vec<&'static str> {
        let rollout = Rollout { newest: Revisions { keeper: "new".into(), plugin: "new".into() }, budget_left: 1 };
        let (at, cluster) = (clock(), ClusterFacts { rollout: Some(rollout), ..ClusterFacts::default() });
        let name = |action: &NodeAction| {
            if let NodeAction::ReportKeeper(verdict) = action { verdict.reason } else { action.name() }
        };
        facts.observe(at(0));
        decide(&facts, &cluster, &SETTINGS, at(seconds)).iter().map(name).collect()
    }

    fn names(facts: NodeFacts) -> Vec<&'static str> {
        names_after(0, facts)
    }

    #[test]
    fn the_keepers_label_lasts_from_enabling_until_the_last_client_has_left() {
        assert_eq!(names(labelled(true, false, &[])), ["LabelNode"]);
        assert_eq!(names(labelled(false, false, &[MpsClient, Keeper(running("new"))])), ["LabelNode"]);
        assert_eq!(names(labelled(false, true, &[Keeper(running("new"))])), ["ReleaseNode"]);
        for settled in [
            labelled(true, true, &[]),
            labelled(false, true, &[MpsClient]),
            labelled(false, true, &[Plugin(running("new"))]),
            labelled(false, false, &[MpsClient]),
            labelled(false, false, &[]),
        ] {
            assert_eq!(names(settled.clone()), [""; 0], "{settled:?}");
        }
    }

    #[test]
    fn an_administrators_gpu_node_loses_its_status_with_its_node() {
        let mut facts = NodeFacts { labels: None, ..node(&[]) };
        assert_eq!(names(facts.clone()), [""; 0]);
        facts.gpu_node.as_mut().unwrap().has_settings = true;
        assert_eq!(names(facts), ["ReleaseNode"]);
    }

    #[test]
    fn the_keeper_releases_a_paused_driver_only_once_it_has_no_clients() {
        let paused = |has_label, roles: &[PodRole]| {
            let labels =
                Some(NodeLabels { enabled: true, keeper: has_label, driver_paused: true, ..NodeLabels::default() });
            names(NodeFacts { labels, ..labelled(true, has_label, roles) })
        };
        assert_eq!(paused(true, &[Keeper(running("new"))]), ["ReleaseDriver"]);
        assert_eq!(paused(true, &[Keeper(running("new")), MpsClient]), [""; 0]);
        assert_eq!(paused(false, &[]), [""; 0]);
    }

    #[test]
    fn an_outdated_keeper_is_replaced_only_on_an_idle_node() {
        let reported = |roles: &[PodRole]| {
            let mut facts = node(&[&[Plugin(running("new"))], roles].concat());
            let verdict = Verdict::yes("UpToDate", "the keeper is the one that the installed chart describes");
            facts.gpu_node.as_mut().unwrap().keeper_up_to_date =
                Some(verdict.into_condition(KEEPER_UP_TO_DATE, &[], Timestamp::UNIX_EPOCH));
            facts
        };
        assert_eq!(names(reported(&[Keeper(running("old"))])), ["Replacing", "ReplaceKeeper"]);
        assert_eq!(names(reported(&[Keeper(running("old")), MpsClient])), ["WaitingForPods"]);
        assert_eq!(names(reported(&[Keeper(running("new"))])), [""; 0]);
        assert_eq!(decide(&reported(&[Keeper(running("old"))]), &Default::default(), &SETTINGS, Instant::now()), []);
    }

    #[test]
    fn model_labels_follow_the_gpu_node_and_leave_with_it() {
        let label = |name: &str| BTreeMap::from([(name.to_owned(), "2".to_owned())]);
        let mut facts = node(&[]);
        facts.gpu_node.as_mut().unwrap().model_labels = label("L4");
        assert_eq!(model_changes(&label("L4"), &facts), None);
        let replaced = [("A10".into(), None), ("L4".into(), Some("2".into()))];
        assert_eq!(model_changes(&label("A10"), &facts), Some(replaced.into()));
        facts.gpu_node = None;
        assert_eq!(model_changes(&label("L4"), &facts), Some([("L4".into(), None)].into()));
    }

    #[test]
    fn rejected_pods_are_cleared_from_our_nodes_only() {
        let rejected = [PodRole::Rejected { uid: "uid".into() }];
        assert_eq!(names(labelled(true, true, &rejected)), ["ClearRejectedPod"]);
        assert_eq!(names(labelled(false, false, &rejected)), [""; 0]);
    }

    #[test]
    fn a_gpu_node_with_no_plugin_behind_it_is_closed_once() {
        let unready = || node(&[Plugin(DaemonPod { is_ready: false, ..running("new") })]);
        let closed = |mut facts: NodeFacts, plugin_is_gone| {
            let gpu_node = facts.gpu_node.as_mut().unwrap();
            (gpu_node.is_open, gpu_node.plugin_is_gone) = (false, plugin_is_gone);
            facts
        };
        for stale in [node(&[]), unready(), closed(node(&[]), false)] {
            assert_eq!((names_after(9, stale.clone()), names_after(10, stale)), (vec![], vec!["ReportPluginGone"]));
        }
        for truthful in [node(&[Plugin(running("new"))]), closed(unready(), false), closed(node(&[]), true)] {
            assert_eq!(names_after(999, truthful), [""; 0]);
        }
    }
}
