//! Keeps, for waiting pods, the plan that would make room for each by moving others.
//!
//! *filter* only looks a plan up. The search runs in the queue's passes, at a limited rate. That also limits the writes,
//! since each new plan costs a retry of the pod, a new scheduling reason and an event.

use std::{
    cmp::Reverse,
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    cluster::ClusterState,
    defrag::{DefragPlan, Move, Planner, advice},
    pod_info::PodInfo,
    preemption::Budgets,
};
use crate::watch::Key;

/// The shortest time between two searches, for any pods.
const SEARCH_INTERVAL: Duration = Duration::from_millis(250);
/// How long the result of a search stands, unless a pod of its plan leaves.
const RESULT_LIFETIME: Duration = Duration::from_secs(5);
/// A search locks the cache. Looking once at every pod and GPU of 1,000 nodes takes a tenth of this.
pub const MAX_STEPS: usize = 250_000;

/// What to say in place of the usual cure, for the error of one node.
#[derive(Clone, Debug, PartialEq)]
pub struct Cure {
    pub node: String,
    pub text: String,
}

#[derive(Debug, Default)]
pub struct Advisor {
    /// By the pod's UID: when it was last searched for, and the plan if there was one.
    results: HashMap<String, (Instant, Option<DefragPlan>)>,
    last_search: Option<Instant>,
    next_search: Option<Instant>,
}

impl Advisor {
    /// When [`Self::search`] has more to do.
    pub fn next_search(&self) -> Option<Instant> {
        self.next_search
    }

    /// Searches for the pod whose result is the oldest, if it is time. Each pod comes with the nodes that suit it.
    pub fn search<'a>(
        &mut self,
        cluster: &ClusterState,
        budgets: &Budgets,
        waiting: impl FnOnce() -> Vec<(&'a Arc<PodInfo>, &'a [String])>,
        now: Instant,
    ) {
        self.next_search = self.last_search.map(|last| last + SEARCH_INTERVAL).filter(|next| now < *next);
        if self.next_search.is_some() {
            return;
        }
        let waiting = waiting();
        let mut known = std::mem::take(&mut self.results);
        self.results = waiting.iter().filter_map(|(pod, _)| known.remove_entry(&pod.uid)).collect();
        self.results.retain(|_, (_, plan)| plan.as_ref().is_none_or(|plan| is_current(cluster, plan)));
        let due = |pod: &PodInfo| self.results.get(&pod.uid).map(|(at, _)| *at + RESULT_LIFETIME);
        let first = waiting.iter().min_by_key(|(pod, _)| (due(pod), Reverse(pod.request.priority), &pod.key));
        let Some((pod, nodes)) = first else { return };
        self.next_search = due(pod).filter(|due| now < *due);
        if self.next_search.is_none() {
            let planner = Planner { cluster, budgets, obstacle: &|_| None, max_steps: MAX_STEPS };
            self.results.insert(pod.uid.clone(), (now, planner.plan(pod, nodes).ok()));
            (self.last_search, self.next_search) = (Some(now), Some(now + SEARCH_INTERVAL));
        }
    }

    /// `nodes` are those that suit the pod apart from GPUs, sorted.
    pub fn cure(&self, cluster: &ClusterState, key: &Key, nodes: &[String]) -> Option<Cure> {
        let pod = cluster.pod(key)?;
        let cure = match pod.reserved_node().filter(|_| pod.held_gpus.is_some()) {
            Some(node) => Cure { node: node.into(), text: advice::UNDER_WAY.into() },
            None => {
                let plan = self.results.get(&pod.uid)?.1.as_ref().filter(|plan| is_current(cluster, plan))?;
                Cure { node: plan.node().into(), text: advice::cure(plan, &key.namespace) }
            }
        };
        nodes.binary_search(&cure.node).is_ok().then_some(cure)
    }
}

fn is_current(cluster: &ClusterState, plan: &DefragPlan) -> bool {
    let stays =
        |Move { pod, .. }: &Move| cluster.pod(&pod.key).is_some_and(|now| now.uid == pod.uid && !now.terminating);
    plan.moves.iter().all(stays)
}
