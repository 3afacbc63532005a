//! Finds a workload whose replicas are all on one GPU, so that one fault or one failed card stops them all.

use std::collections::HashSet;

use gpushare_api::{
    gpu_model,
    gpu_settings::GpuSettings,
    names::MEMORY_RESOURCE,
    node::{Gpu, Health, Mode},
    pod,
    record::Record,
    share::Placement,
};

use super::{
    facts::Facts,
    family::Family,
    finding::{Check, Finding},
    workloads,
};

pub fn check(check: Check, family: &Family, facts: &Facts) -> Option<Finding> {
    // The pods of a Job are not replicas that stand in for each other.
    if family.root.kind.ends_with("Job") {
        return None;
    }
    let placed: Vec<_> = family.live_pods().filter(|pod| pod::planned_gpus(pod).next().is_some()).collect();
    let gpus: HashSet<_> = placed.iter().flat_map(|pod| pod::planned_gpus(pod)).collect();
    let (&[first, _, ..], &[uuid]) = (&placed[..], &Vec::from_iter(gpus)[..]) else { return None };
    let admitted = Record::of(first)?.share;
    let spec = workloads::share(family, facts).map(|share| &share.spec).or(admitted.as_ref().map(|share| &share.spec));
    let placement = spec.and_then(|spec| spec.placement).unwrap_or_default();

    let gib = pod::requests(first, MEMORY_RESOURCE).map(|(_, gib)| gib).max()?;
    let models = pod::gpu_models(first, spec);
    let could_take_one = |gpu: &Gpu, settings: GpuSettings| {
        gpu.uuid != uuid
            && gpu.shareable_gib >= gib
            && gpu.health != Health::Failed
            && !settings.is_closed()
            && settings.reserved_for.is_none_or(|team| team == family.namespace())
            && gpu.kept_for.as_ref().is_none_or(|kept| kept.namespace == family.namespace())
            && gpu_model::matches(&models, &gpu_model::normalize(&gpu.model))
    };
    let other_exists = facts.gpu_nodes.as_ref().ok().map(|nodes| {
        nodes.iter().any(|node| {
            let sharing = node.status.iter().filter(|status| status.fixed_mode != Some(Mode::Whole));
            sharing.flat_map(|status| &status.gpus).any(|gpu| could_take_one(gpu, node.spec.gpu(gpu.index)))
        })
    });
    let step = match (placement, &admitted) {
        _ if other_exists == Some(false) => return None,
        (Placement::SameGpu, _) => return None,
        (Placement::Spread, _) => {
            "its share has placement: Spread, so delete one pod while another GPU has room".into()
        }
        (Placement::Pack, Some(share)) => {
            format!("set placement: Spread in the share {}, and replace the pods", share.name)
        }
        (Placement::Pack, None) => "join a share that has placement: Spread".into(),
    };
    let cure = if other_exists.is_some() { step } else { format!("if the cluster has another GPU: {step}") };
    let message = format!("all {} replicas are on one GPU ({uuid}), so one fault stops them all", placed.len());
    Some(check.warning("ReplicasOnOneGpu", message, cure))
}

#[cfg(test)]
mod tests {
    use gpushare_api::{
        GpuNode,
        names::{PLANNED_GPU_ANNOTATION, RECORD_ANNOTATION},
        node::GpuNodeStatus,
    };
    use serde_json::{from_value, json};

    use super::*;

    fn warns(placement: &str, planned: &[&str], other: Gpu) -> bool {
        let record = json!({"share": {"name": "s", "spec": {"memory": "4Gi", "placement": placement}}}).to_string();
        let pods = planned.iter().map(|gpu| {
            let annotations = json!({RECORD_ANNOTATION: record, PLANNED_GPU_ANNOTATION: gpu});
            let containers = json!([{"name": "c", "resources": {"limits": {MEMORY_RESOURCE: "4"}}}]);
            from_value(json!({"metadata": {"annotations": annotations}, "spec": {"containers": containers}})).unwrap()
        });
        let status = Some(GpuNodeStatus { gpus: vec![gpu("a"), other], ..GpuNodeStatus::default() });
        let gpu_nodes = Ok(vec![GpuNode { status, ..GpuNode::new("n", Default::default()) }]);
        let family = Family { pods: pods.collect(), ..Family::default() };
        check(Check::Shares, &family, &Facts { gpu_nodes, ..Facts::none() }).is_some()
    }

    fn gpu(uuid: &str) -> Gpu {
        Gpu { uuid: uuid.into(), shareable_gib: 15, health: Health::Healthy, ..Gpu::default() }
    }

    #[test]
    fn replicas_on_one_gpu_are_named_only_if_another_could_take_one() {
        assert!(warns("Pack", &["a", "a"], gpu("b")) && warns("Spread", &["a", "a"], gpu("b")));
        assert!(!warns("Pack", &["a"], gpu("b")) && !warns("Pack", &["a", "a", "b"], gpu("b")));
        assert!(!warns("SameGpu", &["a", "a"], gpu("b")));
        assert!(!warns("Pack", &["a", "a"], Gpu { shareable_gib: 3, ..gpu("b") }));
        assert!(!warns("Pack", &["a", "a"], Gpu { health: Health::Failed, ..gpu("b") }));
    }
}
