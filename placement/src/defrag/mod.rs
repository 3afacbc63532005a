//! Finds the fewest pods to move so that a waiting pod fits. To *move* a pod is to evict it, so that its controller
//! makes a replacement, which placement puts on another GPU.
//!
//! - [`movable`] says which pods may be moved, and [`constraints`] and [`hosts`] on which nodes a pod can run.
//! - `search` goes through the sets of such pods, the smallest first, and `simulate` tries one set.
//! - [`advice`] puts a plan into the waiting pod's scheduling reason.
//!
//! A plan is carried out one pod at a time, while its GPUs are [held](crate::pod_info::HeldGpus) for the waiting pod. A
//! pod moves only into room that is free already, so no replacement waits for another pod to exit, or preempts one.

pub mod advice;
pub mod constraints;
pub mod hosts;
pub mod movable;
mod search;
mod simulate;

use std::{fmt, sync::Arc};

use self::{movable::Obstacle, search::Search};
use crate::{cluster::ClusterState, pod_info::PodInfo, preemption::Budgets};

/// The most pods that one plan moves.
pub const MAX_MOVES: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct DefragPlan {
    /// The GPUs that the waiting pod gets. They are on one node.
    pub gpus: Vec<GpuRef>,
    /// In the order in which to make them, which is the largest pod first.
    pub moves: Vec<Move>,
}

impl DefragPlan {
    pub fn node(&self) -> &str {
        &self.gpus[0].node
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Move {
    pub pod: Arc<PodInfo>,
    /// For a pod with a whole GPU, that GPU's shareable memory.
    pub gib: u32,
    pub from: GpuRef,
    /// Placement's first choice. The scheduler may prefer another node that has room too.
    pub to: GpuRef,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GpuRef {
    pub node: String,
    pub index: u32,
    pub uuid: Arc<str>,
}

impl fmt::Display for GpuRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.node, self.index)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoPlan {
    /// The pod fits now, or will once the pods that are terminating have gone.
    NotNeeded,
    /// No set of up to [`MAX_MOVES`] pods makes room.
    Impossible,
    /// The search used up [`Planner::max_steps`].
    SearchLimit,
}

#[derive(Clone, Copy)]
pub struct Planner<'a> {
    pub cluster: &'a ClusterState,
    pub budgets: &'a Budgets,
    /// The caller's own reason to leave a pod where it is, if it has one.
    pub obstacle: &'a dyn Fn(&PodInfo) -> Option<Obstacle>,
    /// Bounds the time of one search. A step looks at one pod, one GPU or one node.
    pub max_steps: usize,
}

impl Planner<'_> {
    /// The plan with the fewest pods, and then the least memory. `nodes` suit the waiting pod apart from GPUs.
    pub fn plan(self, waiting: &Arc<PodInfo>, nodes: &[String]) -> Result<DefragPlan, NoPlan> {
        Search::run(self, waiting, nodes, &|pod, others| self.obstacle_for(pod, waiting, others).is_none())
    }

    /// Where there is no plan: the pods that would make room if any pod could be moved, each with why it cannot.
    pub fn obstacles(self, waiting: &Arc<PodInfo>, nodes: &[String]) -> Vec<(Arc<PodInfo>, Obstacle)> {
        let moves = Search::run(self, waiting, nodes, &|_, _| true).map(|plan| plan.moves).unwrap_or_default();
        let pods: Vec<_> = moves.into_iter().map(|step| step.pod).collect();
        let blocked =
            |(at, pod): (usize, &Arc<PodInfo>)| Some((pod.clone(), self.obstacle_for(pod, waiting, &pods[..at])?));
        pods.iter().enumerate().filter_map(blocked).collect()
    }

    /// Why `pod` may not be moved in addition to `others`.
    fn obstacle_for(self, pod: &PodInfo, waiting: &PodInfo, others: &[Arc<PodInfo>]) -> Option<Obstacle> {
        movable::obstacle(self.cluster, pod, waiting)
            .or_else(|| (self.obstacle)(pod))
            .or_else(|| (!self.budgets.allow(pod, others.iter())).then_some(Obstacle::Budget))
    }
}
