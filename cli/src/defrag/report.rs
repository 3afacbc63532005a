//! Finds the first waiting pod that moves can help, and says why they cannot help those before it. Nothing here does I/O.

use std::{collections::HashMap, sync::Arc};

use gpushare_api::key::Key;
use gpushare_placement::{
    defrag::{DefragPlan, MAX_MOVES, Move, NoPlan, Planner},
    pod_info::PodInfo,
};
use serde::Serialize;

use super::snapshot::{Snapshot, WaitingPod};
use crate::terminal::{plain, table};

/// Replicas share one search.
const MAX_SEARCHES: usize = 20;
const MAX_LINES: usize = 10;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    plan: Option<PlanReport>,
    pub applied: bool,
    /// The pods for which there is no plan.
    not_helped: Vec<NotHelped>,
    /// The number of waiting pods that were not looked at.
    not_examined: usize,
}

#[derive(Serialize)]
struct PodName {
    namespace: String,
    pod: String,
}

#[derive(Serialize)]
struct PlanReport {
    #[serde(flatten)]
    waiting: PodName,
    /// As NODE/INDEX.
    gpus: Vec<String>,
    moves: Vec<MoveReport>,
}

#[derive(Serialize)]
struct MoveReport {
    #[serde(flatten)]
    moved: PodName,
    gib: u32,
    from: String,
    to: String,
}

#[derive(Serialize)]
struct NotHelped {
    #[serde(flatten)]
    waiting: PodName,
    reason: String,
}

impl PodName {
    fn of(pod: &PodInfo) -> Self {
        Self { namespace: pod.key.namespace.clone(), pod: pod.key.name.clone() }
    }

    fn key(&self) -> Key {
        Key::new(&self.namespace, &self.pod)
    }
}

pub fn examine(snapshot: &Snapshot, waiting: &[&WaitingPod]) -> (Report, Option<(Arc<PodInfo>, DefragPlan)>) {
    let mut report = Report { not_examined: waiting.len(), ..Report::default() };
    let mut reasons: HashMap<_, String> = HashMap::new();
    for waiting in waiting {
        let (pod, nodes) = (&waiting.pod, snapshot.nodes_for(waiting));
        let workload = (&pod.request, nodes.clone());
        if !reasons.contains_key(&workload) && reasons.len() == MAX_SEARCHES {
            break;
        }
        report.not_examined -= 1;
        let known = reasons.get(&workload).cloned().map(Err);
        match known.unwrap_or_else(|| snapshot.with_planner(|_| true, |planner| search(planner, pod, &nodes))) {
            Ok(plan) => {
                let describe = |Move { pod, gib, from, to }: &Move| MoveReport {
                    moved: PodName::of(pod),
                    gib: *gib,
                    from: from.to_string(),
                    to: to.to_string(),
                };
                let (gpus, moves) = (plan.gpus.iter().map(ToString::to_string), plan.moves.iter().map(describe));
                report.plan =
                    Some(PlanReport { waiting: PodName::of(pod), gpus: gpus.collect(), moves: moves.collect() });
                return (report, Some((pod.clone(), plan)));
            }
            Err(reason) => {
                reasons.insert(workload, reason.clone());
                report.not_helped.push(NotHelped { waiting: PodName::of(pod), reason });
            }
        }
    }
    (report, None)
}

fn search(planner: Planner, pod: &Arc<PodInfo>, nodes: &[String]) -> Result<DefragPlan, String> {
    if nodes.is_empty() {
        return Err(
            "its scheduling reason names no pod to move: `kubectl gpushare doctor POD` says why it waits".into()
        );
    }
    planner.plan(pod, nodes).map_err(|no_plan| match no_plan {
        NoPlan::NotNeeded => "a GPU has room for it, or will once terminating pods have gone".into(),
        NoPlan::SearchLimit => format!("the search found no plan within its limit of {} steps", planner.max_steps),
        NoPlan::Impossible => {
            let obstacles = planner.obstacles(pod, nodes);
            let obstacles: Vec<_> = obstacles.iter().map(|(pod, obstacle)| format!("{} {obstacle}", pod.key)).collect();
            match obstacles.is_empty() {
                true => format!("no move of up to {MAX_MOVES} pods into free room would help: wait, or add GPUs"),
                false => format!("moving pods would make room, but {}", obstacles.join(", and ")),
            }
        }
    })
}

impl Report {
    pub fn draw(&self, will_apply: bool) -> String {
        let line = |text: String| plain(&text) + "\n";
        let not_helped = self.not_helped.iter().take(MAX_LINES);
        let mut text: String =
            not_helped.map(|pod| line(format!("No plan for {}: {}.", pod.waiting.key(), pod.reason))).collect();
        if self.not_helped.len() > MAX_LINES {
            text += &format!("No plan for {} more pods: -o yaml lists them.\n", self.not_helped.len() - MAX_LINES);
        }
        let Some(plan) = &self.plan else {
            return match self.not_examined {
                0 if text.is_empty() => "No pod is waiting for a GPU.\n".into(),
                0 => text,
                count => text + &format!("{count} more pods are waiting: name one to look for its plan.\n"),
            };
        };
        text += &line(format!("To make room for {} on GPU {}, move:", plan.waiting.key(), plan.gpus.join(" and ")));
        let row = |step: &MoveReport| {
            let MoveReport { moved: PodName { namespace, pod }, gib, from, to } = step;
            [namespace, pod, &format!("{gib} GiB"), from, to].map(|cell| plain(cell)).to_vec()
        };
        let header = ["NAMESPACE", "POD", "MEMORY", "FROM", "TO"].map(String::from).to_vec();
        text += &table(&[header].into_iter().chain(plan.moves.iter().map(row)).collect::<Vec<_>>());
        if !will_apply {
            let PodName { namespace, pod } = &plan.waiting;
            text += &line(format!(
                "A move restarts the pod. To go ahead: kubectl gpushare defrag -n {namespace} {pod} --apply"
            ));
        }
        if self.not_examined > 0 {
            text += &format!("Other waiting pods: {}. Run defrag again for the next.\n", self.not_examined);
        }
        text
    }
}
