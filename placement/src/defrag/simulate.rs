//! Tries one set of moves on a copy of the nodes that it touches. Every decision is placement's own.

use std::{borrow::Cow, cmp::Reverse, collections::HashMap, sync::Arc};

use gpushare_api::key::Key;

use super::{DefragPlan, GpuRef, Move, NoPlan, Planner, constraints::HostResources};
use crate::{
    cluster::ClusterState,
    gpu_capacity::{FitInput, GpuCapacity},
    node_capacity::{Fit, NodeCapacity},
    node_info::NodeInfo,
    pod_info::{PodInfo, Stage},
};

pub(super) struct Simulator<'a> {
    cluster: &'a ClusterState,
    waiting: &'a Arc<PodInfo>,
    /// Every node with the free GiB of its emptiest GPU, the most first.
    destinations: Vec<(i64, &'a str, &'a NodeInfo)>,
    /// The pending pods of higher priority, which would take freed room that suits them.
    rivals: Vec<&'a Arc<PodInfo>>,
    steps_left: usize,
}

/// What the moves so far have changed.
#[derive(Default)]
struct Changes<'a> {
    /// By node: each replacement that has arrived, and where.
    arrivals: HashMap<&'a str, Vec<(Arc<PodInfo>, Fit)>>,
    /// A namespace for each GPU that a replacement has newly isolated.
    isolated: Vec<String>,
}

impl Changes<'_> {
    fn fit_input<'c>(&self, cluster: &'c ClusterState, pod: &'c PodInfo) -> FitInput<'c> {
        let isolated = self.isolated.iter().filter(|namespace| **namespace == pod.request.namespace).count();
        cluster.fit_input_after(&pod.request, isolated as u32)
    }
}

impl<'a> Simulator<'a> {
    pub fn new(Planner { cluster, max_steps, .. }: Planner<'a>, waiting: &'a Arc<PodInfo>) -> Self {
        let destination = |node: &'a String| {
            let node_info = cluster.node_info(node)?;
            let room = |gpu: &GpuCapacity| if gpu.assignments.is_empty() { gpu.shareable.into() } else { gpu.free };
            let usable = node_info.capacity.gpus.iter().filter(|gpu| gpu.healthy && !gpu.held_whole);
            Some((usable.map(room).max()?, node.as_str(), node_info))
        };
        let mut destinations: Vec<_> = cluster.nodes().filter_map(destination).collect();
        destinations.sort_unstable_by_key(|(free, node, _)| (Reverse(*free), *node));
        let is_rival = |pod: &&Arc<PodInfo>| {
            pod.stage == Stage::Pending && !pod.terminating && pod.request.priority > waiting.request.priority
        };
        Self {
            cluster,
            waiting,
            destinations,
            rivals: cluster.pods().filter(is_rival).collect(),
            steps_left: max_steps,
        }
    }

    pub fn spend(&mut self, steps: usize) -> Result<(), NoPlan> {
        self.steps_left = self.steps_left.checked_sub(steps).ok_or(NoPlan::SearchLimit)?;
        Ok(())
    }

    /// A cheap first test of whether a pod of this size can go anywhere.
    pub fn could_fit_somewhere(&self, gib: u32) -> bool {
        self.destinations.first().is_some_and(|(free, ..)| *free >= gib.into())
    }

    pub fn needs_no_move(&self, node_info: &NodeInfo) -> bool {
        self.freed(node_info, &[]).fit(self.cluster.fit_input(&self.waiting.request)).is_ok()
    }

    /// The node as the waiting pod will find it.
    fn freed<'n>(&self, node_info: &'n NodeInfo, moved: &[Arc<PodInfo>]) -> Cow<'n, NodeCapacity> {
        let capacity = self.cluster.capacity_for(node_info, &self.waiting.key, &self.waiting.request);
        let is_gone = |pod: &PodInfo| pod.terminating || moved.iter().any(|moved| moved.key == pod.key);
        if capacity.pods().any(|pod| is_gone(pod)) { Cow::Owned(capacity.without(is_gone)) } else { capacity }
    }

    /// The plan that moves these pods of the node, if that makes room and each has somewhere to go.
    pub fn try_moving(&mut self, node: &str, pods: &[Arc<PodInfo>]) -> Result<Option<DefragPlan>, NoPlan> {
        let cluster = self.cluster;
        let Some(node_info) = cluster.node_info(node) else { return Ok(None) };
        self.spend(node_info.pods.len() + self.rivals.len())?;
        let freed = self.freed(node_info, pods);
        let Ok(fit) = freed.fit(cluster.fit_input(&self.waiting.request)) else { return Ok(None) };
        let held: Vec<_> = fit.shared.into_iter().chain(fit.whole).collect();
        let takes_the_room = |rival: &&Arc<PodInfo>| {
            let input = cluster.fit_input(&rival.request);
            cluster.hosts().admits(rival, node) && node_info.capacity.fit(input).is_err() && freed.fit(input).is_ok()
        };
        if self.rivals.iter().any(takes_the_room) {
            return Ok(None);
        }
        let gpus = &node_info.capacity.gpus;
        let mut leaving = Vec::new();
        for pod in pods {
            let has_pod = |gpu: &&GpuCapacity| gpu.assignments.iter().any(|own| own.pod.key == pod.key);
            let Some(gpu) = held.iter().map(|index| &gpus[*index]).find(has_pod) else { return Ok(None) };
            leaving.push((pod, if pod.request.whole > 0 { gpu.shareable } else { pod.request.gib }, gpu));
        }
        leaving.sort_by_key(|(pod, gib, _)| (Reverse(*gib), &pod.key));
        let (mut changes, mut moves) = (Changes::default(), Vec::new());
        for (pod, gib, from) in leaving {
            let Some(to) = self.replace(pod, gib, (node, &held), &mut changes)? else { return Ok(None) };
            moves.push(Move { pod: pod.clone(), gib, from: gpu_ref(node, from), to });
        }
        let mut freed = freed.into_owned();
        changes.arrivals.get(node).into_iter().flatten().for_each(|(pod, fit)| freed.assign(pod, fit));
        let gpus = held.iter().map(|index| gpu_ref(node, &gpus[*index])).collect();
        Ok(freed.fit(changes.fit_input(cluster, self.waiting)).is_ok().then_some(DefragPlan { gpus, moves }))
    }

    /// Places the pod's replacement, while the GPUs `held` of its node are held for the waiting pod.
    fn replace(
        &mut self,
        pod: &Arc<PodInfo>,
        gib: u32,
        (own_node, held): (&str, &[usize]),
        changes: &mut Changes<'a>,
    ) -> Result<Option<GpuRef>, NoPlan> {
        let cluster = self.cluster;
        // A pod of a `SameGpu` share is moved only if it is the share's only one, so its replacement may go anywhere.
        let input = FitInput { pinned_gpus: None, ..changes.fit_input(cluster, pod) };
        let roomy = self.destinations.partition_point(|(free, ..)| *free >= i64::from(pod.request.gib));
        self.spend(roomy)?;
        let place_on = |&(_, node, node_info): &(i64, &'a str, &'a NodeInfo)| {
            let arrivals = changes.arrivals.get(node).map_or(&[][..], Vec::as_slice);
            let mut capacity = cluster.capacity_for(node_info, &Key::default(), &pod.request);
            arrivals.iter().for_each(|(pod, fit)| capacity.to_mut().assign(pod, fit));
            if node == own_node {
                held.iter().for_each(|index| capacity.to_mut().gpus[*index].hold_for(self.waiting));
            }
            let fit = capacity.fit(input).ok()?;
            let arriving =
                arrivals.iter().fold(HostResources::default(), |sum, (pod, _)| sum.plus(1, pod.constraints.requests));
            let hosts = cluster.hosts();
            let may_run = if node == own_node { hosts.admits(pod, node) } else { hosts.has_room(pod, node, arriving) };
            let position = fit.shared.or(fit.whole.first().copied()).filter(|_| may_run)?;
            let gpu = &capacity.gpus[position];
            let isolates = pod.request.is_isolated() && !gpu.isolated && !gpu.is_reserved_for(&pod.request);
            Some((node, &node_info.capacity.gpus[position], isolates, fit))
        };
        let best =
            self.destinations[..roomy].iter().filter_map(place_on).min_by_key(|(node, .., fit)| (fit.rank, *node));
        // A pod with a whole GPU does not say how much memory it needs, so it must not land on a smaller one.
        let Some((node, gpu, isolates, fit)) = best.filter(|(_, gpu, ..)| gpu.shareable >= gib) else {
            return Ok(None);
        };
        changes.isolated.extend(isolates.then(|| pod.request.namespace.clone()));
        changes.arrivals.entry(node).or_default().push((pod.clone(), fit));
        Ok(Some(gpu_ref(node, gpu)))
    }
}

fn gpu_ref(node: &str, gpu: &GpuCapacity) -> GpuRef {
    GpuRef { node: node.into(), index: gpu.index, uuid: gpu.uuid.clone() }
}
