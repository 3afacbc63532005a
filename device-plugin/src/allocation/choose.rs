//! Chooses the GPU for a container, from the devices that the kubelet has free and the plans on the node's pods.
//!
//! The kubelet's request does not say which pod it is for, only how many devices it wants. That number is enough to
//! find the planned GPU, because the scheduler extender delays a pod's binding while the node has an unallocated
//! container of the same size that is planned for another GPU.

use std::collections::BTreeMap;

use gpushare_api::{
    names::MEMORY_RESOURCE,
    plan::Plan,
    pod,
    whole_gpus::{self, FreeGpu},
};
use k8s_openapi::api::core::v1::Pod;

/// One GPU as the kubelet's request shows it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Candidate {
    /// The units of the requested resource that the kubelet has free on it: GiB, or 1 for the whole GPU.
    pub available: u32,
    /// It is held whole and the request is for a share, or the reverse.
    pub in_other_mode: bool,
    pub healthy: bool,
    /// A pod that asks for this amount and has no plan would be blocked on it.
    pub off_limits: bool,
    /// Such a pod does not accept its model.
    pub wrong_model: bool,
    pub index: u32,
    pub model: String,
    pub nvlink_peers: Vec<u32>,
}

/// The node's GPUs, by UUID.
pub type Candidates = BTreeMap<String, Candidate>;

/// What is planned on one GPU for the pods that the kubelet may still have to allocate.
#[derive(Default)]
struct PlannedUse {
    /// In GiB, one for each share container.
    sizes: Vec<u32>,
    gib: u64,
    /// Its position among the whole GPUs of a pod's plan.
    whole: Option<usize>,
}

/// By the GPU's UUID.
fn plans<'a>(pods: impl Iterator<Item = &'a Pod>) -> BTreeMap<String, PlannedUse> {
    let mut plans = BTreeMap::<_, PlannedUse>::new();
    for pod in pods.filter(|pod| pod::is_unallocated(pod)) {
        let Plan { shared, whole } = Plan::of(pod);
        if let Some(uuid) = shared {
            let plan = plans.entry(uuid).or_default();
            plan.sizes.extend(pod::requests(pod, MEMORY_RESOURCE).map(|(_, gib)| gib));
            plan.gib += u64::from(pod::peak(pod, |container| pod::amount(container, MEMORY_RESOURCE)));
        }
        whole.into_iter().enumerate().for_each(|(at, uuid)| plans.entry(uuid).or_default().whole = Some(at));
    }
    plans
}

fn fitting(gpus: &Candidates, units: u32) -> impl Iterator<Item = (&str, &Candidate)> {
    let fitting = gpus.iter().filter(move |(_, gpu)| gpu.available >= units && !gpu.in_other_mode);
    fitting.map(|(uuid, gpu)| (uuid.as_str(), gpu))
}

/// Whether a pod that the kubelet may still have to allocate asks for this. If none does, the request is for a pod
/// that was deleted by force, and must not take memory that is planned for others.
fn is_expected(pods: &[Pod], resource: &str, amount: u32) -> bool {
    let unallocated = pods.iter().filter(|pod| pod::is_unallocated(pod));
    unallocated.flat_map(|pod| pod::requests(pod, resource)).any(|(_, asked)| asked == amount)
}

/// The GPU for a container that asks for `gib`, given the node's pods as the API server has them now: the one planned
/// for that size. Without a plan it is the fullest that fits, preferably one that takes the pod, is healthy and is not
/// needed by other plans.
pub fn shared<'a>(gpus: &'a Candidates, pods: &[Pod], gib: u32) -> Option<&'a str> {
    let (plans, no_plan) = (plans(pods.iter()), PlannedUse::default());
    let is_expected = is_expected(pods, MEMORY_RESOURCE, gib);
    let ranked = fitting(gpus, gib).filter_map(|(uuid, gpu)| {
        let plan = plans.get(uuid).unwrap_or(&no_plan);
        let spare = u64::from(gpu.available - gib).checked_sub(plan.gib).filter(|_| plan.whole.is_none());
        let is_unplanned = !plan.sizes.contains(&gib);
        let rank = (is_unplanned, gpu.off_limits, !gpu.healthy, spare.is_none(), gpu.wrong_model, spare, gpu.available);
        (is_expected || spare.is_some()).then_some((rank, uuid))
    });
    ranked.min().map(|(_, uuid)| uuid)
}

/// The GPUs for a container that asks for `count` of `resource`, the name of whole GPUs. Those planned come first,
/// whatever their number: the plan is the pod's, and its containers take from it in turn. Without a plan they are of one
/// model, if enough of those are as good in other respects.
pub fn whole<'a>(gpus: &'a Candidates, pods: &[Pod], resource: &str, count: u32) -> Option<Vec<&'a str>> {
    let asks = |pod, resource| pod::requests(pod, resource).next().is_some();
    let plans = plans(pods.iter().filter(|pod| asks(pod, resource) || asks(pod, MEMORY_RESOURCE)));
    let is_expected = is_expected(pods, resource, count);
    let mut ranked: Vec<_> = fitting(gpus, 1).filter(|(uuid, _)| is_expected || !plans.contains_key(*uuid)).collect();
    let rank = |(uuid, gpu): &(&str, &Candidate)| {
        let plan = plans.get(*uuid);
        let position = plan.and_then(|plan| plan.whole);
        (position.is_none(), position, gpu.off_limits, !gpu.healthy, plan.is_some(), gpu.wrong_model)
    };
    ranked.sort_by_key(rank);
    let worst = rank(ranked.get((count as usize).checked_sub(1)?)?);
    ranked.retain(|gpu| rank(gpu) <= worst);
    let free: Vec<_> = ranked
        .iter()
        .map(|(_, gpu)| FreeGpu { index: gpu.index, model: &gpu.model, nvlink_peers: &gpu.nvlink_peers })
        .collect();
    let has_plan = rank(&ranked[0]).1.is_some();
    let alike = whole_gpus::choose(&free, &[count]).filter(|_| !has_plan).map(|choice| choice.positions);
    Some(alike.unwrap_or_else(|| (0..count as usize).collect()).into_iter().map(|at| ranked[at].0).collect())
}

#[cfg(test)]
mod tests {
    use gpushare_api::names::{PLANNED_GPU_ANNOTATION, WHOLE_RESOURCE};
    use serde_json::json;

    use super::*;

    /// Healthy GPUs named a, b, c.
    fn gpus(available: [u32; 3]) -> Candidates {
        let gpu = |available| Candidate { available, healthy: true, ..Candidate::default() };
        ["a", "b", "c"].into_iter().map(String::from).zip(available.map(gpu)).collect()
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
        let (gpus, pods) = (gpus([15, 15, 8]), [share(4, "b"), share(8, "a")]);
        assert_eq!([4, 8].map(|gib| shared(&gpus, &pods, gib)), [Some("b"), Some("a")]);
    }

    #[test]
    fn the_plans_of_pods_that_have_started_or_finished_are_ignored() {
        for status in [json!({"startTime": "2026-01-01T00:00:00Z"}), json!({"phase": "Failed"})] {
            let old = Pod { status: serde_json::from_value(status).unwrap(), ..share(4, "a") };
            assert_eq!(shared(&gpus([4, 15, 15]), &[old, share(4, "c")], 4), Some("c"));
        }
    }

    #[test]
    fn without_a_plan_that_can_be_kept_the_tightest_gpu_is_taken() {
        for pods in [vec![], vec![share(4, "a")], vec![share(4, "unknown")]] {
            assert_eq!(shared(&gpus([3, 9, 5]), &pods, 4), Some("c"));
        }
        assert_eq!(shared(&gpus([3, 3, 3]), &[], 4), None);
    }

    #[test]
    fn a_pod_without_a_plan_leaves_others_their_room() {
        let pods = [share(8, "a"), pod(&[(WHOLE_RESOURCE, 1)], "b")];
        assert_eq!(shared(&gpus([9, 15, 15]), &pods, 4), Some("c"));
        assert_eq!(whole(&gpus([1, 1, 1]), &[share(8, "a")], WHOLE_RESOURCE, 2), Some(vec!["b", "c"]));
    }

    #[test]
    fn a_pod_that_was_deleted_before_its_allocation_takes_no_planned_room() {
        let pods = [share(8, "a")];
        assert_eq!([4, 1].map(|gib| shared(&gpus([9, 0, 0]), &pods, gib).is_some()), [false, true]);
        assert_eq!(whole(&gpus([1, 0, 0]), &pods, WHOLE_RESOURCE, 1), None);
    }

    #[test]
    fn a_gpu_held_in_the_other_mode_is_never_given_even_if_planned() {
        let mut gpus = gpus([15, 0, 0]);
        gpus.get_mut("a").unwrap().in_other_mode = true;
        assert_eq!(shared(&gpus, &[share(4, "a")], 4), None);
        assert_eq!(whole(&gpus, &[pod(&[(WHOLE_RESOURCE, 1)], "a")], WHOLE_RESOURCE, 1), None);
    }

    #[test]
    fn an_unhealthy_gpu_is_given_only_if_planned_or_the_last() {
        let mut gpus = gpus([9, 15, 0]);
        gpus.get_mut("a").unwrap().healthy = false;
        assert_eq!(shared(&gpus, &[], 4), Some("b"));
        assert_eq!(shared(&gpus, &[share(4, "a")], 4), Some("a"));
        gpus.remove("b");
        assert_eq!(shared(&gpus, &[], 4), Some("a"));
    }

    #[test]
    fn a_gpu_that_is_off_limits_is_given_only_if_planned_or_the_last() {
        let mut gpus = gpus([9, 15, 0]);
        gpus.get_mut("a").unwrap().off_limits = true;
        assert_eq!((shared(&gpus, &[], 4), shared(&gpus, &[share(4, "a")], 4)), (Some("b"), Some("a")));
        assert_eq!(whole(&gpus, &[], WHOLE_RESOURCE, 1), Some(vec!["b"]));
        assert_eq!(whole(&gpus, &[], WHOLE_RESOURCE, 2), Some(vec!["b", "a"]));
    }

    #[test]
    fn whole_gpus_follow_the_plans_order_or_are_of_one_model() {
        let mut gpus = gpus([1; 3]);
        gpus.get_mut("a").unwrap().model = "H100".into();
        assert_eq!(whole(&gpus, &[], WHOLE_RESOURCE, 2), Some(vec!["b", "c"]));
        let pods = [pod(&[(WHOLE_RESOURCE, 2), (WHOLE_RESOURCE, 1)], "c,b,a")];
        assert_eq!(whole(&gpus, &pods, WHOLE_RESOURCE, 2), Some(vec!["c", "b"]));
    }

    #[test]
    fn a_pod_with_shares_and_whole_gpus_gets_each_where_planned() {
        let pods = [pod(&[(WHOLE_RESOURCE, 1), (MEMORY_RESOURCE, 4), (MEMORY_RESOURCE, 2)], "b,c")];
        let free = gpus([15; 3]);
        assert_eq!([4, 2].map(|gib| shared(&free, &pods, gib)), [Some("b"); 2]);
        assert_eq!(whole(&gpus([1; 3]), &pods, WHOLE_RESOURCE, 1), Some(vec!["c"]));
    }
}
