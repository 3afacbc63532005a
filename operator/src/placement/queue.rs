//! The pending pods for which *filter* found no node.
//!
//! The scheduler does not watch GpuNodes, so it would not retry these pods for minutes. The queue checks them against
//! the cluster state, and returns [`Step`]s: which pods the scheduler should retry now, and which pods to evict for
//! one.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap, HashSet, hash_map::Entry},
    sync::Arc,
    time::{Duration, Instant},
};

use kube::core::ObjectMeta;

use super::{
    advisor::{Advisor, Cure},
    cluster::ClusterState,
    fit_error::FitError,
    pod_info::{HeldGpus, NOMINATION_TIMEOUT, PodInfo, Stage},
    preemption::{self, Budgets, Victims},
    request::GpuRequest,
};
use crate::watch::Key;

/// How long we trust the scheduler's list of the nodes that suit a pod apart from GPUs. No pod is evicted on an older
/// list.
const FILTER_RESULT_LIFETIME: Duration = Duration::from_secs(2);
/// How long a requeued pod keeps its place ahead of pods of lower priority.
const QUEUE_POSITION_LIFETIME: Duration = Duration::from_secs(5);
/// How long to wait before retrying a preemption that the API server refused.
const PREEMPTION_BACKOFF: Duration = Duration::from_secs(10);
/// How long one preemption blocks another for the same pod. By then the watch shows its nomination and its victims.
const PREEMPTION_DECISION_LIFETIME: Duration = Duration::from_secs(5);
/// Room for one pod may suit thousands. Requeueing a few at a time lets the scheduler fill it first.
const MAX_REQUEUES: usize = 8;
/// How many replicas of one workload are told which pods to move. A plan makes room for only one.
const MAX_ADVISED_REPLICAS: usize = 3;

#[derive(Debug)]
pub enum Step {
    /// Make the scheduler retry the pod.
    Requeue(Arc<PodInfo>),
    Preempt {
        pod: Arc<PodInfo>,
        node: String,
        victims: Victims,
    },
}

/// What the replicas of one workload have in common, so that it is stored and evaluated once.
#[derive(Debug, Eq, Hash, PartialEq)]
struct Workload {
    request: GpuRequest,
    /// The nodes that suit the pod apart from GPUs, sorted.
    nodes: Vec<String>,
    /// The errors that *filter* gave. `None`: an earlier process refused the pod.
    reported_errors: Option<BTreeSet<FitError>>,
}

#[derive(Debug)]
struct PendingPod {
    uid: String,
    workload: Arc<Workload>,
    since: Instant,
    /// The scheduler has been made to retry it.
    requeued: bool,
    /// The cache has shown the pod. The scheduler may ask about a new pod before that.
    seen: bool,
    /// When preemption for it last failed.
    failed: Option<Instant>,
    /// What *filter* said about moving pods.
    reported_cure: Option<Cure>,
}

#[derive(Clone)]
enum RetryResult {
    Fits,
    Preempts(String, Victims),
    /// It still fits nowhere, but the message in its status is out of date.
    ReasonChanged,
    Unchanged,
}

#[derive(Debug, Default)]
pub struct PendingQueue {
    pods: HashMap<Key, PendingPod>,
    /// Each with a revision of the cluster state at which it fitted nowhere, or 0.
    workloads: HashMap<Arc<Workload>, u64>,
    /// For each nominated pod that now fits on its node, since when. For one with held GPUs, since they were last renewed.
    has_room_since: HashMap<Key, (Instant, Option<Box<HeldGpus>>)>,
    /// By the pod's UID, when a preemption was last decided for it, and where. None: the scheduler chooses the node.
    preemptions: HashMap<String, (Instant, Option<String>)>,
    advisor: Advisor,
}

impl PendingQueue {
    pub fn count(&self) -> usize {
        self.pods.len()
    }

    /// Returns what the pod's reason is to say about moving pods.
    pub(super) fn add(
        &mut self,
        cluster: &ClusterState,
        pod: &ObjectMeta,
        request: GpuRequest,
        mut nodes: Vec<String>,
        reported_errors: BTreeSet<FitError>,
        now: Instant,
    ) -> Option<Cure> {
        nodes.sort_unstable();
        let cure = self.advisor.cure(cluster, &Key::of(pod), &nodes);
        self.insert(
            Key::of(pod),
            pod.uid.clone().unwrap_or_default(),
            Workload { request, nodes, reported_errors: Some(reported_errors) },
            cure.clone(),
            now,
        );
        cure
    }

    /// Adds the pods that were pending when this process started. The scheduler may have kept running, and will not ask
    /// about them again by itself.
    pub fn adopt_pending_pods(&mut self, cluster: &ClusterState, now: Instant) {
        let nodes: Vec<_> = cluster.nodes().cloned().collect();
        for pod in cluster.pods().filter(|pod| pod.stage == Stage::Pending) {
            self.insert(
                pod.key.clone(),
                pod.uid.clone(),
                Workload { request: pod.request.clone(), nodes: nodes.clone(), reported_errors: None },
                None,
                now,
            );
        }
    }

    fn insert(&mut self, key: Key, uid: String, workload: Workload, reported_cure: Option<Cure>, now: Instant) {
        let workload =
            self.workloads.get_key_value(&workload).map_or_else(|| Arc::new(workload), |(known, _)| known.clone());
        self.workloads.entry(workload.clone()).or_default();
        self.pods.insert(
            key,
            PendingPod { uid, workload, since: now, requeued: false, seen: false, failed: None, reported_cure },
        );
    }

    /// Notes that the pod was requeued at `at`, unless it has been refused again since.
    pub fn mark_requeued(&mut self, key: &Key, at: Instant) {
        if let Some(pending) = self.pods.get_mut(key).filter(|pending| pending.since <= at) {
            (pending.requeued, pending.since) = (true, at);
        }
    }

    pub fn mark_preemption_failed(&mut self, key: &Key, at: Instant) {
        if let Some(pending) = self.pods.get_mut(key) {
            pending.failed = Some(at);
            self.preemptions.remove(&pending.uid);
        }
    }

    /// Notes that the scheduler is about to preempt for this pod itself.
    pub fn leave_to_scheduler(&mut self, uid: String, now: Instant) {
        self.preemptions.insert(uid, (now, None));
    }

    /// The node on which [`Self::steps`] has just decided to preempt for this pod.
    pub fn preempting_on(&self, uid: &str, now: Instant) -> Option<&str> {
        self.preemptions.get(uid).filter(|(at, _)| now - *at < PREEMPTION_DECISION_LIFETIME)?.1.as_deref()
    }

    pub fn forget(&mut self, key: &Key) {
        self.pods.remove(key);
    }

    /// The nodes on which a pending pod of a higher priority fits now. Such a pod was refused just before the capacity
    /// came free, and must get it first.
    pub fn nodes_wanted_above(&self, cluster: &ClusterState, priority: i32) -> HashSet<&str> {
        let live = self
            .workloads
            .iter()
            .filter(|(workload, _)| Arc::strong_count(workload) > 1 && workload.reported_errors.is_some());
        let no_pod = &Key::default();
        live.filter(|(workload, _)| workload.request.priority > priority)
            .flat_map(|(workload, full_at)| {
                let input = cluster.fit_input(&workload.request);
                let changed = cluster.edited_after(*full_at).filter_map(|node| workload.nodes.binary_search(node).ok());
                changed
                    .map(|index| workload.nodes[index].as_str())
                    .filter(move |node| cluster.fit(no_pod, input, node).is_ok())
            })
            .collect()
    }

    /// What to do now, the highest priority first, with at most one preemption. Call it again once the steps are done.
    pub fn steps(&mut self, cluster: &mut ClusterState, budgets: &Budgets, now: Instant) -> Vec<Step> {
        self.expire(cluster, now);
        self.advisor.search(cluster, budgets, || pods_to_advise(&self.pods, cluster), now);
        let mut queue: Vec<_> = self.pods.iter().filter(|(_, pending)| !pending.requeued).collect();
        queue.sort_by_key(|(key, pending)| (Reverse(pending.workload.request.priority), pending.since, *key));
        let mut outcomes = HashMap::new();
        let (mut steps, mut stale_reasons) = (Vec::new(), Vec::new());
        for (key, pending) in queue {
            let Some(pod) = cluster.pod(key).filter(|pod| pod.uid == pending.uid).cloned() else {
                continue;
            };
            let kind = (Arc::as_ptr(&pending.workload), pod.reserved_node().map(|_| key));
            let left_to_scheduler = matches!(self.preemptions.get(&pending.uid), Some((_, None)));
            let outcome = match outcomes.entry(kind) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let (outcome, is_full) = self.evaluate(cluster, budgets, key, &pending.workload);
                    self.workloads.insert(pending.workload.clone(), if is_full { cluster.revision() } else { 0 });
                    new.insert(outcome)
                }
            };
            match outcome.clone() {
                RetryResult::Preempts(..) if pending.failed.is_some() || left_to_scheduler => {}
                RetryResult::Preempts(node, victims)
                    if pending.workload.reported_errors.is_some() && now - pending.since < FILTER_RESULT_LIFETIME =>
                {
                    self.preemptions.insert(pending.uid.clone(), (now, Some(node.clone())));
                    steps.push(Step::Preempt { pod, node, victims });
                    return steps;
                }
                // Keep looking for a preemption: the pods that were refused most recently are at the end of the queue.
                _ if steps.len() == MAX_REQUEUES => {}
                RetryResult::Fits | RetryResult::Preempts(..) => steps.push(Step::Requeue(pod)),
                RetryResult::ReasonChanged => stale_reasons.push(Step::Requeue(pod)),
                RetryResult::Unchanged => {
                    if pending.reported_cure != self.advisor.cure(cluster, key, &pending.workload.nodes) {
                        stale_reasons.push(Step::Requeue(pod));
                    }
                }
            }
        }
        steps.into_iter().chain(stale_reasons).take(MAX_REQUEUES).collect()
    }

    /// What could be done for a pod of the workload, and whether it fits on none of its nodes.
    fn evaluate(
        &self,
        cluster: &ClusterState,
        budgets: &Budgets,
        key: &Key,
        workload: &Workload,
    ) -> (RetryResult, bool) {
        let input = cluster.fit_input(&workload.request);
        let mut errors = BTreeSet::new();
        let mut wanted = None;
        for node in &workload.nodes {
            errors.insert(match cluster.fit(key, input, node) {
                Err(error) => error,
                Ok(_) => {
                    let wanted =
                        wanted.get_or_insert_with(|| self.nodes_wanted_above(cluster, workload.request.priority));
                    if !wanted.contains(node.as_str()) {
                        return (RetryResult::Fits, false);
                    }
                    FitError::OthersFirst
                }
            });
        }
        let is_full = wanted.is_none();
        // A node that the scheduler nominated is not among the workload's nodes until its victims have freed their CPU.
        let has_room_elsewhere =
            matches!(cluster.fit_on_reserved_node(key, input), Some((_, Ok(_) | Err(FitError::Preempting))));
        if workload.request.preempts
            && !has_room_elsewhere
            && errors.last().is_some_and(|nearest| *nearest < FitError::Preempting)
        {
            let options = workload.nodes.iter().filter_map(|node| {
                let victims = preemption::victims(cluster, budgets, key, input, node, &[])?;
                // With no victim and the nomination in place, there is nothing left to do but wait.
                let nominated = cluster.pod(key).is_some_and(|pod| pod.reserved_node() == Some(node));
                (!(victims.is_empty() && nominated)).then_some((node, victims))
            });
            if let Some((node, victims)) = options.min_by_key(|(_, victims)| preemption::cost(victims)) {
                return (RetryResult::Preempts(node.clone(), victims), is_full);
            }
        }
        let differs = workload.reported_errors.as_ref().is_some_and(|reported| *reported != errors);
        (if differs { RetryResult::ReasonChanged } else { RetryResult::Unchanged }, is_full)
    }

    /// Whether [`Self::steps`] could change its answer by the passing of time alone.
    pub fn has_timers(&self) -> bool {
        !self.has_room_since.is_empty()
            || !self.preemptions.is_empty()
            || self.pods.values().any(|pending| pending.requeued || !pending.seen || pending.failed.is_some())
    }

    /// When [`Self::steps`] should next look for pods to move, even if nothing that it is woken for has changed.
    pub fn next_search(&self) -> Option<Instant> {
        self.advisor.next_search()
    }

    fn expire(&mut self, cluster: &mut ClusterState, now: Instant) {
        self.pods.retain(|key, pending| {
            let is_recent = now - pending.since < QUEUE_POSITION_LIFETIME;
            let Some(pod) = cluster.pod(key).filter(|pod| pod.uid == pending.uid) else {
                return !pending.seen && is_recent;
            };
            pending.seen = true;
            pending.failed.take_if(|failed| now - *failed > PREEMPTION_BACKOFF);
            pod.stage <= Stage::Reserved && !pod.terminating && (!pending.requeued || is_recent)
        });
        self.preemptions.retain(|_, (at, _)| now - *at < PREEMPTION_DECISION_LIFETIME);
        self.workloads.retain(|workload, _| Arc::strong_count(workload) > 1);
        let has_room = |pod: &&Arc<PodInfo>| {
            let fits = |node| cluster.fit(&pod.key, cluster.fit_input(&pod.request), node).is_ok();
            pod.held_gpus.is_some() || pod.reserved_node().is_some_and(fits)
        };
        let since = |pod: &Arc<PodInfo>| {
            let known = self.has_room_since.get(&pod.key).filter(|(_, held)| *held == pod.held_gpus);
            (pod.key.clone(), (known.map_or(now, |(since, _)| *since), pod.held_gpus.clone()))
        };
        self.has_room_since = cluster.nominated_pods().filter(has_room).map(since).collect();
        for (key, _) in self.has_room_since.extract_if(|_, (since, _)| now - *since > NOMINATION_TIMEOUT) {
            cluster.set_nomination_expired(&key, true);
        }
    }
}

/// The first replicas, by name, of each workload that other pods may be in the way of. Each comes with its nodes.
fn pods_to_advise<'a>(
    pods: &'a HashMap<Key, PendingPod>,
    cluster: &'a ClusterState,
) -> Vec<(&'a Arc<PodInfo>, &'a [String])> {
    let mut replicas: HashMap<_, Vec<_>> = HashMap::new();
    for (key, PendingPod { workload, .. }) in pods {
        let is_blocked = |errors: &BTreeSet<FitError>| errors.iter().any(|error| error.is_caused_by_pods());
        if let Some(pod) = cluster.pod(key).filter(|_| workload.reported_errors.as_ref().is_none_or(is_blocked)) {
            let first = replicas.entry(Arc::as_ptr(workload)).or_default();
            first.push((pod, workload.nodes.as_slice()));
            first.sort_by_key(|(pod, _)| &pod.key);
            first.truncate(MAX_ADVISED_REPLICAS);
        }
    }
    replicas.into_values().flatten().collect()
}
