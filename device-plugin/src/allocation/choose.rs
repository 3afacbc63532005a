//! The plugin's side of the bind rule: which GPU a request of a given size is meant for.

use std::collections::BTreeMap;

use gpushare_api::{names::MEMORY_RESOURCE, pod};
use k8s_openapi::api::core::v1::Pod;

/// One GPU as the kubelet's request shows it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Card {
    /// The units of the requested resource that the kubelet has free on it: GiB, or 1 for the whole GPU.
    pub available: u32,
    /// It is held the other way: whole for a share, or shared for a whole GPU.
    pub held_otherwise: bool,
    pub healthy: bool,
}

/// The node's GPUs, by UUID.
pub type Cards = BTreeMap<String, Card>;

/// What is planned on one GPU for the pods that the kubelet may still have to allocate.
#[derive(Default)]
struct Promise {
    sizes: Vec<u32>,
    whole: bool,
}

/// A plan names the GPU of the pod's shares first, if it has any, and then its whole GPUs.
fn promises<'a>(pods: impl Iterator<Item = &'a Pod>) -> BTreeMap<&'a str, Promise> {
    let mut promises = BTreeMap::<_, Promise>::new();
    for pod in pods.filter(|pod| pod::is_unallocated(pod)) {
        let mut sizes: Vec<_> = pod::requests(pod, MEMORY_RESOURCE).map(|(_, gib)| gib).collect();
        for uuid in pod::planned_gpus(pod) {
            let promise = promises.entry(uuid).or_default();
            promise.whole |= sizes.is_empty();
            promise.sizes.append(&mut sizes);
        }
    }
    promises
}

fn fitting(cards: &Cards, units: u32) -> impl Iterator<Item = (&str, &Card)> {
    let fitting = cards.iter().filter(move |(_, card)| card.available >= units && !card.held_otherwise);
    fitting.map(|(uuid, card)| (uuid.as_str(), card))
}

/// Whether a pod that the kubelet may still have to allocate asks for this. If none does, the request is that of a pod
/// that was deleted by force, and must leave the others their room.
fn is_expected(pods: &[Pod], resource: &str, amount: u32) -> bool {
    let unallocated = pods.iter().filter(|pod| pod::is_unallocated(pod));
    unallocated.flat_map(|pod| pod::requests(pod, resource)).any(|(_, asked)| asked == amount)
}

/// The GPU for a container that asks for `gib`, given the node's pods as the API server has them now: the one planned
/// for that size. Without a plan it is the tightest, if possible a healthy one that leaves others' plans their room.
pub fn shared<'a>(cards: &'a Cards, pods: &[Pod], gib: u32) -> Option<&'a str> {
    let (promises, nothing) = (promises(pods.iter()), Promise::default());
    let is_expected = is_expected(pods, MEMORY_RESOURCE, gib);
    let ranked = fitting(cards, gib).filter_map(|(uuid, card)| {
        let promise = promises.get(uuid).unwrap_or(&nothing);
        let promised: u64 = promise.sizes.iter().map(|size| u64::from(*size)).sum();
        let spare = u64::from(card.available - gib).checked_sub(promised).filter(|_| !promise.whole);
        let rank = (!promise.sizes.contains(&gib), !card.healthy, spare.is_none(), spare, card.available);
        (is_expected || spare.is_some()).then_some((rank, uuid))
    });
    ranked.min().map(|(_, uuid)| uuid)
}

/// The GPUs for a container that asks for `count` of `resource`, the name of whole GPUs. Those planned come first,
/// whatever their number: the plan is the pod's, and its containers take from it in turn.
pub fn whole<'a>(cards: &'a Cards, pods: &[Pod], resource: &str, count: u32) -> Option<Vec<&'a str>> {
    let asks = |pod, resource| pod::requests(pod, resource).next().is_some();
    let promises = promises(pods.iter().filter(|pod| asks(pod, resource) || asks(pod, MEMORY_RESOURCE)));
    let is_expected = is_expected(pods, resource, count);
    let mut ranked: Vec<_> =
        fitting(cards, 1).filter(|(uuid, _)| is_expected || !promises.contains_key(uuid)).collect();
    ranked.sort_by_key(|(uuid, card)| {
        let promise = promises.get(uuid);
        (!promise.is_some_and(|promise| promise.whole), !card.healthy, promise.is_some())
    });
    Some(ranked.get(..count as usize)?.iter().map(|(uuid, _)| *uuid).collect())
}

#[cfg(test)]
mod tests {
    use gpushare_api::names::{PLANNED_GPU_ANNOTATION, WHOLE_RESOURCE};
    use serde_json::json;

    use super::*;

    /// Healthy GPUs named a, b, c.
    fn cards(available: [u32; 3]) -> Cards {
        let card = |available| Card { available, held_otherwise: false, healthy: true };
        ["a", "b", "c"].into_iter().map(String::from).zip(available.map(card)).collect()
    }

    fn pod(containers: &[(&str, u32)], plan: &str) -> Pod {
        let container =
            |&(resource, n): &(&str, u32)| json!({"name": "", "resources": {"limits": {resource: n.to_string()}}});
        let containers: Vec<_> = containers.iter().map(container).collect();
        let pod =
            json!({"metadata": {"annotations": {PLANNED_GPU_ANNOTATION: plan}}, "spec": {"containers": containers}});
        serde_json::from_value(pod).unwrap()
    }

    fn share(gib: u32, plan: &str) -> Pod {
        pod(&[(MEMORY_RESOURCE, gib)], plan)
    }

    #[test]
    fn each_size_goes_to_the_gpu_planned_for_it() {
        let (cards, pods) = (cards([15, 15, 8]), [share(4, "b"), share(8, "a")]);
        assert_eq!([4, 8].map(|gib| shared(&cards, &pods, gib)), [Some("b"), Some("a")]);
    }

    #[test]
    fn the_plans_of_pods_that_have_started_or_ended_are_ignored() {
        for status in [json!({"startTime": "2026-01-01T00:00:00Z"}), json!({"phase": "Failed"})] {
            let old = Pod { status: serde_json::from_value(status).unwrap(), ..share(4, "a") };
            assert_eq!(shared(&cards([4, 15, 15]), &[old, share(4, "c")], 4), Some("c"));
        }
    }

    #[test]
    fn without_a_plan_that_can_be_kept_the_tightest_gpu_is_taken() {
        for pods in [vec![], vec![share(4, "a")], vec![share(4, "unknown")]] {
            assert_eq!(shared(&cards([3, 9, 5]), &pods, 4), Some("c"));
        }
        assert_eq!(shared(&cards([3, 3, 3]), &[], 4), None);
    }

    #[test]
    fn a_pod_without_a_plan_leaves_others_their_room() {
        let pods = [share(8, "a"), pod(&[(WHOLE_RESOURCE, 1)], "b")];
        assert_eq!(shared(&cards([9, 15, 15]), &pods, 4), Some("c"));
        assert_eq!(whole(&cards([1, 1, 1]), &[share(8, "a")], WHOLE_RESOURCE, 2), Some(vec!["b", "c"]));
    }

    #[test]
    fn a_pod_that_was_deleted_on_its_way_takes_no_planned_room() {
        let pods = [share(8, "a")];
        assert_eq!([4, 1].map(|gib| shared(&cards([9, 0, 0]), &pods, gib).is_some()), [false, true]);
        assert_eq!(whole(&cards([1, 0, 0]), &pods, WHOLE_RESOURCE, 1), None);
    }

    #[test]
    fn a_gpu_held_the_other_way_is_never_given_even_if_planned() {
        let mut cards = cards([15, 0, 0]);
        cards.get_mut("a").unwrap().held_otherwise = true;
        assert_eq!(shared(&cards, &[share(4, "a")], 4), None);
        assert_eq!(whole(&cards, &[pod(&[(WHOLE_RESOURCE, 1)], "a")], WHOLE_RESOURCE, 1), None);
    }

    #[test]
    fn an_unhealthy_gpu_is_given_only_if_planned_or_the_last() {
        let mut cards = cards([9, 15, 0]);
        cards.get_mut("a").unwrap().healthy = false;
        assert_eq!(shared(&cards, &[], 4), Some("b"));
        assert_eq!(shared(&cards, &[share(4, "a")], 4), Some("a"));
        cards.remove("b");
        assert_eq!(shared(&cards, &[], 4), Some("a"));
    }

    #[test]
    fn a_pod_with_shares_and_whole_gpus_gets_each_where_planned() {
        let pods = [pod(&[(WHOLE_RESOURCE, 1), (MEMORY_RESOURCE, 4), (MEMORY_RESOURCE, 2)], "b,c")];
        let free = cards([15; 3]);
        assert_eq!([4, 2].map(|gib| shared(&free, &pods, gib)), [Some("b"); 2]);
        assert_eq!(whole(&cards([1; 3]), &pods, WHOLE_RESOURCE, 1), Some(vec!["c"]));
    }
}
