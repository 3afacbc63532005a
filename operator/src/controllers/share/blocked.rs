//! Lists the workloads of a share that cannot get their pods: those whose pods are refused, and the Deployments whose
//! rolling update can never finish.

use gpushare_api::{pod, reason::WorkloadReason, share_status::BlockedWorkload};

use super::{
    refusal::{Refusal, RefusalInput},
    room::Room,
    workload::Workload,
    workload_index::WorkloadIndex,
};

const MAX_BLOCKED: usize = 10;

/// Those that only wait for their controller's next attempt come last. `may_be_stuck` is false to leave rolling updates
/// out.
pub fn list(input: RefusalInput, room: &Room, may_be_stuck: bool) -> Vec<BlockedWorkload> {
    let watched =
        input.index.workloads.values().filter(|workload| workload.share == input.name).filter_map(|workload| {
            let refusal = input.of_workload(workload);
            let obstacle =
                may_be_stuck.then(|| rollout_obstacle(workload, refusal.as_ref(), input.index, room)).flatten();
            let cause = obstacle.map(|obstacle| explain_rollout(&obstacle)).or_else(|| refusal.map(explain))?;
            Some((workload.kind.as_str(), workload.name.as_str(), cause))
        });
    let unwatched = input.of_unwatched().map(|(kind, name, refusal)| (kind, name, explain(refusal)));
    let mut blocked: Vec<_> = watched.chain(unwatched).collect();
    blocked.sort_by_key(|(kind, name, (reason, _))| (*reason, *kind, *name));

    let mut listed: Vec<BlockedWorkload> = Vec::new();
    for (kind, name, (reason, message)) in blocked {
        // Several ReplicaSets of one Deployment can be refused at once.
        if listed.len() < MAX_BLOCKED && !listed.iter().any(|known| known.kind == kind && known.name == name) {
            let (kind, name) = (pod::printable(kind), pod::printable(name));
            listed.push(BlockedWorkload { kind, name, reason: reason.to_string(), message });
        }
    }
    listed
}

fn explain(refusal: Refusal) -> (WorkloadReason, String) {
    match refusal {
        Refusal::Quota(shortage) => (
            WorkloadReason::QuotaExceeded,
            format!("its pods are refused, because {shortage}: run fewer or smaller pods, or have the quota raised"),
        ),
        Refusal::Other(error) => (WorkloadReason::PodsRefused, format!("its pods are refused: {error}")),
        Refusal::Cured => (
            WorkloadReason::AwaitingRetry,
            "what refused its pods has changed, and its controller tries again within 17 minutes".into(),
        ),
    }
}

fn explain_rollout((cause, cure): &(String, &str)) -> (WorkloadReason, String) {
    let message = format!(
        "its rolling update cannot finish, because the old pods stay until a new one is ready, and {cause}: set \
         maxSurge: 0 and maxUnavailable: 1 in its spec.strategy.rollingUpdate, or {cure}"
    );
    (WorkloadReason::RolloutStuck, message)
}

/// Why the new pods of a rolling update get no room, and how to make some, if no old pod will ever leave them its own.
fn rollout_obstacle(
    new: &Workload,
    refusal: Option<&Refusal>,
    index: &WorkloadIndex,
    room: &Room,
) -> Option<(String, &'static str)> {
    let (revision, pods) = (new.revision?, index.pods.get(&new.uid));
    let (unschedulable, without_room) = pods.map_or((0, 0), |pods| (pods.unschedulable, pods.without_room));
    let could_fit = room.largest?.possible >= room.pod_gib;
    let obstacle = match refusal {
        Some(Refusal::Quota(shortage)) => (shortage.clone(), "have the quota raised"),
        None if could_fit && unschedulable > 0 && (without_room > 0 || room.free_gib < room.pod_gib) => {
            (format!("no GPU that it may use has room for another {} GiB", room.pod_gib), "make room for one more pod")
        }
        _ => return None,
    };

    let mut old_replicas = 0;
    for other in index.workloads.values().filter(|other| other.name == new.name && other.kind == new.kind) {
        let is_leaving = index.pods.get(&other.uid).is_some_and(|pods| pods.terminating > 0);
        match other.revision? {
            newer if is_leaving || newer.number > revision.number => return None,
            older if older.number < revision.number => old_replicas += older.replicas,
            _ => {}
        }
    }
    let is_starting = revision.created > revision.available + unschedulable;
    // With fewer, an old pod has already left, and its room was not enough.
    let none_has_left = old_replicas + revision.available >= revision.deployment_replicas;
    (old_replicas > 0 && none_has_left && !is_starting).then_some(obstacle)
}
