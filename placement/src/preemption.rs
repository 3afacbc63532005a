//! Chooses the pods to evict for one of higher priority. Only pods whose eviction makes room on the GPU that it will
//! get are chosen, and disruption budgets are respected.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use gpushare_api::key::Key;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::core::{Selector, SelectorExt};

use crate::{
    cluster::ClusterState,
    gpu_capacity::{FitInput, GpuCapacity},
    node_capacity::NodeCapacity,
    pod_info::{PodInfo, Stage},
};

pub type Victims = Vec<Arc<PodInfo>>;

/// The disruption budgets, by namespace and name: each one's selector, and how many evictions it allows now.
#[derive(Debug, Default)]
pub struct Budgets(HashMap<String, HashMap<String, (Selector, i32)>>);

impl Budgets {
    pub fn set(&mut self, key: &Key, budget: Option<&PodDisruptionBudget>) {
        let read = budget.and_then(|budget| {
            let selector = budget.spec.as_ref()?.selector.clone()?.try_into().ok()?;
            let status =
                budget.status.as_ref().filter(|status| status.observed_generation == budget.metadata.generation);
            Some((selector, status.map_or(0, |status| status.disruptions_allowed)))
        });
        let budgets = self.0.entry(key.namespace.clone()).or_default();
        match read {
            Some(read) => budgets.insert(key.name.clone(), read),
            None => budgets.remove(&key.name),
        };
        if budgets.is_empty() {
            self.0.remove(&key.namespace);
        }
    }

    fn covering<'a>(&'a self, pod: &'a PodInfo) -> impl Iterator<Item = &'a (Selector, i32)> {
        let budgets = self.0.get(&pod.key.namespace).into_iter().flat_map(HashMap::values);
        budgets.filter(|(selector, _)| selector.matches(&pod.labels))
    }

    /// Whether `pod` may be evicted in addition to `others`. The API server evicts no pod that two budgets cover.
    pub(crate) fn allow<'a>(&self, pod: &PodInfo, others: impl Iterator<Item = &'a Arc<PodInfo>>) -> bool {
        let mut covering = self.covering(pod);
        let Some((selector, allowed)) = covering.next() else { return true };
        let spent = others.filter(|o| o.key.namespace == pod.key.namespace && selector.matches(&o.labels)).count();
        covering.next().is_none() && (spent as i64) < i64::from(*allowed)
    }
}

/// The lower, the better: the highest priority among the victims, then their number, then their GiB.
pub fn cost(victims: &Victims) -> (Option<i32>, usize, u64) {
    let priority = victims.iter().map(|victim| victim.request.priority).max();
    (priority, victims.len(), victims.iter().map(|victim| u64::from(victim.request.gib)).sum())
}

/// The pods to evict on the node, beyond the scheduler's own victims (given by UID) and the pods of lower priority that
/// are already terminating. The list may be empty. `None`: no preemption makes room there.
pub fn victims(
    cluster: &ClusterState,
    budgets: &Budgets,
    key: &Key,
    input: FitInput,
    node: &str,
    scheduler_victims: &[&str],
) -> Option<Victims> {
    let (node_info, request) = (cluster.node_info(node)?, input.request);
    let has_lower_priority = |pod: &PodInfo| pod.stage >= Stage::Unallocated && pod.request.priority < request.priority;
    if scheduler_victims.is_empty() && !node_info.capacity.pods().any(|pod| has_lower_priority(pod)) {
        return None;
    }
    let removed =
        |pod: &PodInfo| (pod.terminating && has_lower_priority(pod)) || scheduler_victims.contains(&pod.uid.as_str());
    let start = Search {
        capacity: cluster.capacity_for(node_info, key, request).without(removed),
        budgets,
        has_lower_priority: &has_lower_priority,
        scheduler_victims: node_info
            .pods
            .values()
            .filter(|g| !g.terminating && scheduler_victims.contains(&g.uid.as_str()))
            .cloned()
            .collect(),
        victims: Vec::new(),
        taken: Vec::new(),
    };
    // The GPUs of one container must be of one model, so each model is tried by itself too.
    let needs_one_model = request.whole_sets.iter().any(|count| *count > 1);
    let gpus = node_info.capacity.gpus.iter().filter(|_| needs_one_model);
    let models: BTreeSet<_> = gpus.map(|gpu| Some(&gpu.model)).chain([None]).collect();
    models.into_iter().filter_map(|model| start.clone().make_room(input, model)).min_by_key(cost)
}

#[derive(Clone)]
struct Search<'a> {
    capacity: NodeCapacity,
    budgets: &'a Budgets,
    has_lower_priority: &'a dyn Fn(&PodInfo) -> bool,
    /// They use up disruption budgets as our victims do.
    scheduler_victims: Victims,
    victims: Victims,
    /// The GPUs already chosen for the pod.
    taken: Vec<usize>,
}

impl Search<'_> {
    /// `model` is that of the whole GPUs. `None`: any.
    fn make_room(mut self, input: FitInput, model: Option<&Arc<str>>) -> Option<Victims> {
        let request = input.request;
        for _ in 0..request.whole {
            self.free_one_gpu(|gpu| model.is_none_or(|model| gpu.model == *model) && gpu.takes_whole(request))?;
        }
        if request.gib > 0 {
            self.free_one_gpu(|gpu| gpu.takes_share(input).is_ok())?;
        }
        self.capacity.fit(input).is_ok().then_some(self.victims)
    }

    /// Chooses victims, at the least cost, so that `is_enough` is true of one more GPU.
    fn free_one_gpu(&mut self, is_enough: impl Fn(&GpuCapacity) -> bool) -> Option<()> {
        let gpus = self.capacity.gpus.iter().enumerate().filter(|(index, _)| !self.taken.contains(index));
        let options = gpus.filter_map(|(index, gpu)| Some((index, self.victims_on(gpu, &is_enough)?)));
        let (index, victims) = options.min_by_key(|(_, victims)| cost(victims))?;
        self.capacity = self.capacity.without(|pod| among(&victims, pod));
        self.victims.extend(victims);
        self.taken.push(index);
        Some(())
    }

    /// Starts from every pod that may be evicted, then spares each that is not needed: the highest priority first, and
    /// then the smallest.
    fn victims_on(&self, gpu: &GpuCapacity, is_enough: impl Fn(&GpuCapacity) -> bool) -> Option<Victims> {
        let mut candidates: Vec<_> =
            gpu.assignments.iter().map(|assignment| &assignment.pod).filter(|g| (self.has_lower_priority)(g)).collect();
        candidates.sort_by_key(|pod| (pod.request.priority, Reverse(pod.request.gib), &pod.key));
        candidates.dedup_by_key(|pod| &pod.key);
        let mut victims = Victims::new();
        for pod in candidates {
            if self.budgets.allow(pod, self.scheduler_victims.iter().chain(&self.victims).chain(&victims)) {
                victims.push(pod.clone());
            }
        }
        let enough = |victims: &Victims| is_enough(&gpu.without(|pod| among(victims, pod)));
        if !enough(&victims) {
            return None;
        }
        for index in (0..victims.len()).rev() {
            let spared = victims.remove(index);
            if !enough(&victims) {
                victims.insert(index, spared);
            }
        }
        Some(victims)
    }
}

fn among(victims: &Victims, pod: &PodInfo) -> bool {
    victims.iter().any(|victim| std::ptr::eq(&**victim, pod))
}
