//! Decides what happens to the pods of a GPU that stays failed or is being drained. Nothing here does I/O.

use std::time::{Duration, Instant};

use gpushare_api::pod;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{facts::NodeFacts, settings::NodeSettings};
use crate::watch::Key;

/// The cluster's GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FailedCount {
    failed: usize,
    all: usize,
}

impl FailedCount {
    pub fn of<'a>(nodes: impl Iterator<Item = &'a NodeFacts>) -> Self {
        nodes.filter_map(|facts| facts.gpu_node.as_ref()).fold(Self::default(), |count, gpu_node| Self {
            failed: count.failed + gpu_node.failed.len(),
            all: count.all + gpu_node.gpu_count,
        })
    }

    /// So many cards rarely break together. A wrong signal is likelier, and the pods would have nowhere to go.
    pub fn pauses_eviction(self, settings: &NodeSettings) -> bool {
        self.failed > 1 && self.failed * 100 > self.all * usize::from(settings.max_failed_percent)
    }
}

/// Why a pod should leave its GPU.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Cause {
    Failure,
    /// As `Failure`, while [`FailedCount::pauses_eviction`].
    FailureOfMany,
    Drain,
}

/// A pod whose GPU is being drained, or has been failed for long enough.
#[derive(Clone, Debug, PartialEq)]
pub struct AffectedPod {
    pub pod: Key,
    pub uid: String,
    /// Those that hold the GPU.
    pub containers: Vec<String>,
    /// As events name it.
    pub gpu: String,
    pub cause: Cause,
}

pub fn due(facts: &NodeFacts, count: FailedCount, settings: &NodeSettings, now: Instant) -> Vec<AffectedPod> {
    let Some(gpu_node) = &facts.gpu_node else { return Vec::new() };
    let delay = Duration::from_secs(settings.evict_after_seconds);
    // Without its plugin, a GPU may have recovered unseen.
    let stays_failed = |uuid: &String| {
        settings.eviction
            && !gpu_node.plugin_is_gone
            && facts.failed_since.get(uuid).is_some_and(|since| now - *since >= delay)
    };
    let failure = if count.pauses_eviction(settings) { Cause::FailureOfMany } else { Cause::Failure };
    let failed = gpu_node.failed.iter().filter(|(uuid, _)| stays_failed(uuid)).map(|gpu| (gpu, failure));
    let mut due: Vec<AffectedPod> = Vec::new();
    for ((uuid, gpu), cause) in failed.chain(gpu_node.draining.iter().map(|gpu| (gpu, Cause::Drain))) {
        for (uid, (pod, containers)) in &gpu.pods {
            let is_next = facts.next_attempt.get(&(uid.clone(), cause)).is_none_or(|next| now >= *next);
            if is_next && due.iter().all(|other| other.uid != *uid) {
                let (pod, uid, containers) = (pod.clone(), uid.clone(), containers.clone());
                due.push(AffectedPod { pod, uid, containers, gpu: format!("GPU {} ({uuid})", gpu.index), cause });
            }
        }
    }
    due
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Nothing,
    /// It stays, and is told why and what to do.
    Warn(&'static str),
    Evict,
}

/// `pod` is the API server's pod of that name.
pub fn step(affected: &AffectedPod, pod: &Pod) -> Step {
    let inits = || pod.status.iter().flat_map(|status| status.init_container_statuses.iter().flatten());
    let is_done = |name: &String| {
        let is_plain = pod::containers(pod).any(|spec| spec.name == *name && spec.restart_policy.is_none());
        let mut ends =
            inits().filter(|init| init.name == *name).filter_map(|init| init.state.as_ref()?.terminated.as_ref());
        is_plain && ends.any(|end| end.exit_code == 0)
    };
    let is_leaving = pod::has_ended(pod) || pod.metadata.deletion_timestamp.is_some();
    // A static pod names its Node as its controller.
    let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true) && owner.kind != "Node");
    let is_drain = affected.cause == Cause::Drain;
    let is_unharmed = !is_drain && affected.containers.iter().all(is_done);
    if pod.metadata.uid.as_ref() != Some(&affected.uid) || is_leaving || is_unharmed {
        Step::Nothing
    } else if controller.is_none() {
        Step::Warn("no controller would replace it. Delete it and create it again to move it to another GPU")
    } else if is_drain && controller.is_some_and(|owner| owner.kind == "DaemonSet") {
        Step::Warn("it belongs to a DaemonSet. Delete it to move it to another GPU of this node")
    } else if affected.cause == Cause::FailureOfMany {
        Step::Warn(
            "more of the cluster's GPUs are failed than the chart's eviction.maxFailedPercent allows, which may be a \
             false alarm. Delete it to move it to another GPU",
        )
    } else {
        Step::Evict
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{
        super::{
            facts::GpuPods,
            fixtures::{SETTINGS, clock, node},
        },
        *,
    };

    const ONE_OF_TWO: FailedCount = FailedCount { failed: 1, all: 2 };

    fn set_failed(facts: &mut NodeFacts, failed: bool, now: Instant) {
        let pods = [("uid".to_owned(), (Key::new("ns", "a"), vec!["main".to_owned()]))].into();
        facts.gpu_node.as_mut().unwrap().failed =
            failed.then(|| ("GPU-0".into(), GpuPods { index: 0, pods })).into_iter().collect();
        facts.observe(now);
    }

    #[test]
    fn a_pod_is_due_only_after_its_gpu_was_failed_without_a_break() {
        let (at, mut facts) = (clock(), node(&[]));
        for (second, failed) in [(0, true), (20, false), (25, true), (40, true)] {
            set_failed(&mut facts, failed, at(second));
        }
        assert_eq!([54, 55].map(|second| due(&facts, ONE_OF_TWO, &SETTINGS, at(second)).len()), [0, 1]);
        assert_eq!(due(&facts, ONE_OF_TWO, &NodeSettings { eviction: false, ..SETTINGS }, at(99)), []);
        facts.gpu_node.as_mut().unwrap().plugin_is_gone = true;
        assert_eq!(due(&facts, ONE_OF_TWO, &SETTINGS, at(99)), []);
    }

    #[test]
    fn a_pod_that_was_warned_of_a_pause_is_due_as_soon_as_that_ends() {
        let (at, mut facts) = (clock(), node(&[]));
        set_failed(&mut facts, true, at(0));
        facts.next_attempt.insert(("uid".into(), Cause::FailureOfMany), at(1800));
        assert_eq!(due(&facts, FailedCount { failed: 2, all: 2 }, &SETTINGS, at(60)), []);
        assert_eq!(due(&facts, ONE_OF_TWO, &SETTINGS, at(60))[0].cause, Cause::Failure);
    }

    #[test]
    fn a_drain_begins_at_once_even_with_eviction_turned_off() {
        let (at, mut facts) = (clock(), node(&[]));
        set_failed(&mut facts, true, at(0));
        let gpu_node = facts.gpu_node.as_mut().unwrap();
        gpu_node.draining = std::mem::take(&mut gpu_node.failed);
        let settings = NodeSettings { eviction: false, ..SETTINGS };
        assert_eq!(due(&facts, ONE_OF_TWO, &settings, at(0))[0].cause, Cause::Drain);
    }

    #[test]
    fn eviction_pauses_if_most_gpus_are_failed_but_never_for_one() {
        let pauses = |(failed, all)| FailedCount { failed, all }.pauses_eviction(&SETTINGS);
        assert_eq!([(1, 1), (8, 16), (2, 2), (9, 16)].map(pauses), [false, false, true, true]);
    }

    #[test]
    fn only_a_pod_that_needs_the_gpu_and_would_be_replaced_is_evicted() {
        let step_for = |changes: Value, cause| {
            let owner = json!({"apiVersion": "", "kind": "ReplicaSet", "name": "", "uid": "", "controller": true});
            let mut pod = json!({"metadata": {"uid": "uid", "ownerReferences": [owner]}});
            json_patch::merge(&mut pod, &changes);
            let (uid, containers) = ("uid".into(), vec!["main".into()]);
            let affected = AffectedPod { pod: Key::default(), uid, containers, gpu: String::new(), cause };
            step(&affected, &serde_json::from_value(pod).unwrap())
        };
        let init = |exit_code| {
            let statuses = json!([{"name": "main", "state": {"terminated": {"exitCode": exit_code}}}]);
            json!({"spec": {"initContainers": [{"name": "main"}]}, "status": {"initContainerStatuses": statuses}})
        };
        assert_eq!([json!({}), init(1)].map(|pod| step_for(pod, Cause::Failure)), [Step::Evict, Step::Evict]);
        assert!(
            matches!(step_for(json!({}), Cause::FailureOfMany), Step::Warn(why) if why.contains("maxFailedPercent"))
        );
        let bare = step_for(json!({"metadata": {"ownerReferences": null}}), Cause::Failure);
        assert!(matches!(bare, Step::Warn(why) if why.contains("no controller")));
        for pod in [json!({"metadata": {"uid": "successor"}}), json!({"status": {"phase": "Failed"}}), init(0)] {
            assert_eq!(step_for(pod, Cause::Failure), Step::Nothing);
        }
        assert_eq!(step_for(init(0), Cause::Drain), Step::Evict, "it still holds the GPU's memory");
    }
}
