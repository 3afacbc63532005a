//! Goes through the sets of pods whose removal could make room: all sets of one pod, then of two, and so on. Within one
//! size it skips every set that has no less memory than the best plan so far.

use std::{cmp::Reverse, sync::Arc};

use super::{DefragPlan, MAX_MOVES, NoPlan, Planner, simulate::Simulator};
use crate::{gpu_capacity::GpuCapacity, pod_info::PodInfo};

/// Whether a pod may be moved in addition to some others.
type MayMove<'a> = &'a dyn Fn(&PodInfo, &[Arc<PodInfo>]) -> bool;

/// A pod that may be moved, with its [`super::Move::gib`].
pub(super) type Candidate<'a> = (&'a Arc<PodInfo>, u32);

/// What moves could do for one GPU.
struct GpuOptions<'a> {
    /// The largest first.
    candidates: Vec<Candidate<'a>>,
    /// Without all of them, the waiting pod could have it whole.
    can_be_whole: bool,
    /// If it could take the waiting pod's share without all of them: how much memory must leave.
    missing_gib: Option<u32>,
}

pub(super) struct Search<'a> {
    simulator: Simulator<'a>,
    waiting: &'a Arc<PodInfo>,
    may_move: MayMove<'a>,
    /// The set that is being built, and its memory.
    chosen: Vec<Arc<PodInfo>>,
    chosen_gib: u32,
    best: Option<(u32, DefragPlan)>,
}

impl<'a> Search<'a> {
    pub fn run(
        planner: Planner<'a>,
        waiting: &'a Arc<PodInfo>,
        nodes: &'a [String],
        may_move: MayMove<'a>,
    ) -> Result<DefragPlan, NoPlan> {
        let simulator = Simulator::new(planner, waiting);
        let mut search = Self { simulator, waiting, may_move, chosen: Vec::new(), chosen_gib: 0, best: None };
        let mut options = Vec::new();
        for (node, node_info) in nodes.iter().filter_map(|node| Some((node, planner.cluster.node_info(node)?))) {
            if search.simulator.needs_no_move(node_info) {
                return Err(NoPlan::NotNeeded);
            }
            let gpus = node_info.capacity.gpus.iter().map(|gpu| search.options(planner, gpu));
            options.push((node, gpus.collect::<Result<Vec<_>, _>>()?));
        }
        for count in 1..=MAX_MOVES {
            for (node, gpus) in &options {
                search.choose_whole(node, gpus, &mut Vec::new(), count)?;
            }
            if let Some((_, plan)) = search.best {
                return Ok(plan);
            }
        }
        Err(NoPlan::Impossible)
    }

    fn options(&mut self, planner: Planner, gpu: &'a GpuCapacity) -> Result<GpuOptions<'a>, NoPlan> {
        self.simulator.spend(1 + gpu.assignments.len())?;
        let request = &self.waiting.request;
        let mut candidates: Vec<Candidate> = Vec::new();
        for pod in gpu.assignments.iter().map(|assignment| &assignment.pod).filter(|pod| !pod.terminating) {
            let gib = if pod.request.whole > 0 { gpu.shareable } else { pod.request.gib };
            let has_one_gpu = pod.request.whole.saturating_add(pod.request.gib.min(1)) == 1;
            if has_one_gpu && self.simulator.could_fit_somewhere(gib) && (self.may_move)(pod, &[]) {
                candidates.push((pod, gib));
            }
        }
        candidates.sort_by_key(|(pod, gib)| (Reverse(*gib), &pod.key));
        candidates.dedup_by_key(|(pod, _)| Arc::as_ptr(pod));
        let emptied = gpu.without(|pod| pod.terminating || candidates.iter().any(|(own, _)| own.key == pod.key));
        let takes_share = request.gib > 0 && emptied.takes_share(planner.cluster.fit_input(request)).is_ok();
        let spare_gib = u32::try_from(emptied.free - i64::from(request.gib)).unwrap_or(0);
        let movable_gib = candidates.iter().fold(0u32, |sum, (_, gib)| sum.saturating_add(*gib));
        Ok(GpuOptions {
            can_be_whole: emptied.takes_whole(request),
            missing_gib: takes_share.then_some(movable_gib.saturating_sub(spare_gib)),
            candidates,
        })
    }

    /// Empties GPUs after those of `whole` until the waiting pod has enough, and then makes room for its share. It adds
    /// exactly `count` pods.
    fn choose_whole(
        &mut self,
        node: &str,
        gpus: &[GpuOptions],
        whole: &mut Vec<usize>,
        count: usize,
    ) -> Result<(), NoPlan> {
        self.simulator.spend(1)?;
        let request = &self.waiting.request;
        if whole.len() == request.whole as usize {
            if request.gib == 0 {
                return self.choose_shared(node, &[], count, 0);
            }
            for (index, gpu) in gpus.iter().enumerate() {
                if let Some(missing_gib) = gpu.missing_gib.filter(|_| !whole.contains(&index)) {
                    self.choose_shared(node, &gpu.candidates, count, missing_gib)?;
                }
            }
            return Ok(());
        }
        let next = whole.last().map_or(0, |last| last + 1);
        for (index, gpu) in gpus.iter().enumerate().skip(next) {
            if gpu.can_be_whole && gpu.candidates.len() <= count {
                whole.push(index);
                self.with(&gpu.candidates, |search| {
                    search.choose_whole(node, gpus, whole, count - gpu.candidates.len())
                })?;
                whole.pop();
            }
        }
        Ok(())
    }

    /// Adds exactly `count` of the candidates, which must have at least `missing_gib` together.
    fn choose_shared(
        &mut self,
        node: &str,
        candidates: &[Candidate],
        count: usize,
        missing_gib: u32,
    ) -> Result<(), NoPlan> {
        let Some(spare) = candidates.len().checked_sub(count) else { return Ok(()) };
        let sum = |pods: &[Candidate]| pods.iter().fold(0u32, |sum, (_, gib)| sum.saturating_add(*gib));
        let least_gib = self.chosen_gib.saturating_add(missing_gib.max(sum(&candidates[spare..])));
        for first in 0..=spare {
            let cannot_win = self.best.as_ref().is_some_and(|(best_gib, _)| least_gib >= *best_gib);
            if cannot_win || sum(&candidates[first..first + count]) < missing_gib {
                break;
            }
            if count == 0 {
                if let Some(plan) = self.simulator.try_moving(node, &self.chosen)? {
                    self.best = Some((self.chosen_gib, plan));
                }
                break;
            }
            self.simulator.spend(1)?;
            let (pod, gib) = candidates[first];
            if first == 0 || !are_alike(pod, candidates[first - 1].0) {
                let (rest, missing_gib) = (&candidates[first + 1..], missing_gib.saturating_sub(gib));
                self.with(&[(pod, gib)], |search| search.choose_shared(node, rest, count - 1, missing_gib))?;
            }
        }
        Ok(())
    }

    /// Runs `then` with these pods in the set, if they may all be moved.
    fn with(&mut self, pods: &[Candidate], then: impl FnOnce(&mut Self) -> Result<(), NoPlan>) -> Result<(), NoPlan> {
        let (count, gib) = (self.chosen.len(), self.chosen_gib);
        let mut are_allowed = true;
        for (pod, gib) in pods {
            are_allowed &= (self.may_move)(pod, &self.chosen);
            self.chosen.push(Arc::clone(pod));
            self.chosen_gib = self.chosen_gib.saturating_add(*gib);
        }
        let result = if are_allowed { then(self) } else { Ok(()) };
        self.chosen.truncate(count);
        self.chosen_gib = gib;
        result
    }
}

/// Replicas of one workload. A set with the second is no better than the same set with the first.
fn are_alike(a: &PodInfo, b: &PodInfo) -> bool {
    (&a.request, &a.labels, &a.constraints) == (&b.request, &b.labels, &b.constraints)
}
