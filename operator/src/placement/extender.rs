//! Answers the scheduler's *filter*, *prioritize* and *preempt* from the cluster state. The types are those of
//! kube-scheduler's extender protocol, under its names.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize, Serializer};

use super::{
    cluster::ClusterState,
    fit_error::FitError,
    preemption::{self, Budgets},
    queue::PendingQueue,
};
use crate::watch::Key;

/// The scores of the five best ranks. The gap after the first outweighs the score that the scheduler gives a node for
/// having the image.
const SCORES: [u8; 5] = [10, 4, 3, 2, 1];

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ExtenderArgs {
    pub pod: Pod,
    /// The nodes that suit the pod apart from GPUs.
    pub node_names: Vec<String>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ExtenderFilterResult {
    pub node_names: Vec<String>,
    /// "Unresolvable" keeps the scheduler from looking for victims itself: it would not know which GPU they are on.
    pub failed_and_unresolvable_nodes: FailedNodes,
}

/// Nodes, each with its error. It is sent as a map from node to message.
#[derive(Debug, Default)]
pub struct FailedNodes {
    pub nodes: Vec<(String, FitError)>,
    pub texts: BTreeMap<FitError, String>,
}

impl Serialize for FailedNodes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.nodes.iter().map(|(node, error)| (node, &self.texts[error])))
    }
}

pub fn filter(
    cluster: &ClusterState,
    queue: &mut PendingQueue,
    args: ExtenderArgs,
    now: Instant,
) -> ExtenderFilterResult {
    let (key, request) = (Key::of(&args.pod.metadata), cluster.request_of(&args.pod));
    let input = cluster.fit_input(&request);
    let wanted = queue.nodes_wanted_above(cluster, request.priority);
    let (mut fitting, mut refused, mut largest) = (Vec::new(), Vec::new(), 0);
    for node in args.node_names {
        match cluster.fit(&key, input, &node) {
            Ok(_) if wanted.contains(node.as_str()) => refused.push((node, FitError::OthersFirst)),
            Ok(_) => fitting.push(node),
            Err(error) => {
                if error == FitError::TooSmall {
                    largest = largest
                        .max(cluster.node_info(&node).map_or(0, |node_info| node_info.capacity.largest(&request)));
                }
                refused.push((node, error));
            }
        }
    }
    if !fitting.is_empty() {
        // The scheduler reads reasons only when no node is left.
        queue.mark_requeued(&key, now);
        return ExtenderFilterResult { node_names: fitting, failed_and_unresolvable_nodes: FailedNodes::default() };
    }
    let reported_errors: BTreeSet<_> = refused.iter().map(|(_, error)| *error).collect();
    let mut texts: BTreeMap<_, _> =
        reported_errors.iter().map(|error| (*error, error.explain(&request, largest))).collect();
    let nodes = refused.iter().map(|(node, _)| node.clone()).collect();
    if let Some(cure) = queue.add(cluster, &args.pod.metadata, request.clone(), nodes, reported_errors, now)
        && let Some((_, error)) = refused.iter().find(|(node, _)| *node == cure.node)
        && (error.is_caused_by_pods() || *error == FitError::Preempting)
    {
        texts.insert(*error, error.explain_with(&request, &cure.text));
    }
    ExtenderFilterResult { node_names: fitting, failed_and_unresolvable_nodes: FailedNodes { nodes: refused, texts } }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct HostPriority {
    pub host: String,
    pub score: u8,
}

/// A node that is left out scores nothing.
pub fn prioritize(cluster: &ClusterState, args: ExtenderArgs) -> Vec<HostPriority> {
    let (key, request) = (Key::of(&args.pod.metadata), cluster.request_of(&args.pod));
    let input = cluster.fit_input(&request);
    let ranked: Vec<_> = args
        .node_names
        .into_iter()
        .filter_map(|node| Some((cluster.fit(&key, input, &node).ok()?.rank, node)))
        .collect();
    let mut ranks = BTreeSet::new();
    for (rank, _) in &ranked {
        if ranks.insert(*rank) && ranks.len() > SCORES.len() {
            ranks.pop_last();
        }
    }
    let scores: BTreeMap<_, _> = ranks.into_iter().zip(SCORES).collect();
    ranked.into_iter().filter_map(|(rank, host)| Some(HostPriority { host, score: *scores.get(&rank)? })).collect()
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ExtenderPreemptionArgs {
    pub pod: Pod,
    #[serde(flatten)]
    pub candidates: ExtenderPreemptionResult,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ExtenderPreemptionResult {
    pub node_name_to_meta_victims: BTreeMap<String, MetaVictims>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct MetaVictims {
    #[serde(rename = "Pods")]
    pub pods: Vec<MetaPod>,
    #[serde(rename = "NumPDBViolations")]
    pub budget_violations: i64,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct MetaPod {
    #[serde(rename = "UID")]
    pub uid: String,
}

/// The scheduler calls this when it has chosen victims for a resource that it counts itself, such as CPU. A node stays
/// a candidate only if a GPU has room once those are gone, or once further victims are, which this adds. While a
/// preemption for the pod is under way on one node, all other nodes are dropped.
pub fn preempt(
    cluster: &ClusterState,
    queue: &mut PendingQueue,
    budgets: &Budgets,
    ExtenderPreemptionArgs { pod, mut candidates }: ExtenderPreemptionArgs,
    now: Instant,
) -> ExtenderPreemptionResult {
    let (key, request) = (Key::of(&pod.metadata), cluster.request_of(&pod));
    let input = cluster.fit_input(&request);
    let uid = pod.metadata.uid.unwrap_or_default();
    let reserved_node = cluster.fit_on_reserved_node(&key, input).filter(|(_, fit)| *fit == Err(FitError::Preempting));
    let under_way = queue.preempting_on(&uid, now).or(reserved_node.map(|(node, _)| node));
    candidates.node_name_to_meta_victims.retain(|node, scheduler_victims| {
        if under_way.is_some_and(|chosen| chosen != node) {
            return false;
        }
        if cluster.fit(&key, input, node).is_ok() {
            return true;
        }
        let uids: Vec<_> = scheduler_victims.pods.iter().map(|pod| pod.uid.as_str()).collect();
        let Some(more) = preemption::victims(cluster, budgets, &key, input, node, &uids) else { return false };
        scheduler_victims.pods.extend(more.iter().map(|victim| MetaPod { uid: victim.uid.clone() }));
        true
    });
    if !candidates.node_name_to_meta_victims.is_empty() {
        queue.leave_to_scheduler(uid, now);
    }
    candidates
}
