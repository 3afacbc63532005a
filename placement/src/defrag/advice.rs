//! A plan as the cure in the waiting pod's scheduling reason.

use super::{DefragPlan, Move};

/// While a plan is being carried out.
pub const UNDER_WAY: &str = "kubectl gpushare defrag is moving pods to make room";
const MAX_NAMES: usize = 3;
const BEFORE_GPUS: &str = " off GPU ";
const AFTER_GPUS: &str = " would make room: an administrator can run kubectl gpushare defrag";

/// The pod's owner may have no right to see other namespaces, so their pods are only counted.
pub fn cure(plan: &DefragPlan, namespace: &str) -> String {
    let (own, others): (Vec<&Move>, Vec<_>) = plan.moves.iter().partition(|step| step.pod.key.namespace == namespace);
    let mut pods: Vec<_> = own.iter().take(MAX_NAMES).map(|step| format!("pod {}", step.pod.key.name)).collect();
    pods.extend((own.len() > MAX_NAMES).then(|| format!("{} more", own.len() - MAX_NAMES)));
    match others.len() {
        0 => {}
        1 => pods.push("a pod of another namespace".into()),
        count => pods.push(format!("{count} pods of other namespaces")),
    }
    let gpus: Vec<_> = plan.gpus.iter().filter(|gpu| plan.moves.iter().any(|step| step.from == **gpu)).collect();
    let gpus: Vec<_> = gpus.iter().map(ToString::to_string).collect();
    format!("moving {}{BEFORE_GPUS}{}{AFTER_GPUS}", pods.join(" and "), gpus.join(" and "))
}

/// The node that a scheduling reason's [`cure`] names. The scheduler found that it suits the pod apart from GPUs.
pub fn node_in(message: &str) -> Option<&str> {
    Some(message.split_once(AFTER_GPUS)?.0.rsplit_once(BEFORE_GPUS)?.1.split_once('/')?.0)
}
