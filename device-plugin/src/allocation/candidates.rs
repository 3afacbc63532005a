//! Describes the GPUs of one request of the kubelet's, for [`super::choose`].

use gpushare_api::{
    gpu_model,
    isolation::Neighbour,
    node::{Health, Mode},
    plan::Plan,
    pod,
    record::Record,
};
use k8s_openapi::api::core::v1::Pod;

use super::{
    choose::{Candidate, Candidates},
    device_ids,
};
use crate::{
    access::{self, Access},
    state::{ContainerAllocation, State},
};

pub struct DeviceRequest<'a> {
    pub resource: &'a str,
    pub mode: Mode,
    pub amount: u32,
    pub available_ids: &'a [String],
}

/// `pods` and `allocations` are newer than those in `state`.
pub fn of(request: &DeviceRequest, state: &State, pods: &[Pod], allocations: &[ContainerAllocation]) -> Candidates {
    // The request is for one of these, unless it is for a pod with a plan.
    let may_be_asking = |pod: &&Pod| {
        let has_none = |name: &String| {
            !allocations.iter().any(|held| pod.metadata.uid.as_ref() == Some(&held.pod_uid) && held.container == *name)
        };
        let mut asking = pod::requests(pod, request.resource).filter(|(_, amount)| *amount == request.amount);
        pod::is_unallocated(pod) && Plan::of(pod).is_empty() && asking.any(|(container, _)| has_none(&container.name))
    };
    let askers: Vec<_> =
        pods.iter().filter(may_be_asking).map(|pod| (pod, Record::of(pod).and_then(|record| record.share))).collect();
    let candidate = |(uuid, available): (&str, u32)| {
        let held = || allocations.iter().filter(|held| held.gpu == uuid);
        let in_other_mode = held().any(|held| held.mode() != request.mode);
        let Some(gpu) = state.gpu(uuid) else {
            return (uuid.to_owned(), Candidate { available, in_other_mode, ..Candidate::default() });
        };
        let Access { settings, blocked, .. } = Access::of(state, &gpu.info);
        let others: Vec<_> = held()
            .filter(|held| !blocked.contains_key(held.pod_uid.as_str()))
            .map(ContainerAllocation::as_neighbour)
            .collect();
        let model = gpu_model::normalize(&gpu.info.model);
        let (mut off_limits, mut wrong_model) = (false, false);
        for (pod, share) in &askers {
            let asker = Neighbour {
                namespace: pod.metadata.namespace.as_deref().unwrap_or_default(),
                share: share.as_ref().map(|share| share.name.as_str()),
                isolation: share.as_ref().and_then(|share| share.spec.isolation).unwrap_or_default(),
            };
            off_limits |= access::refusal(&settings, asker, &others).is_some();
            wrong_model |= !gpu_model::matches(&pod::gpu_models(pod, share.as_ref().map(|share| &share.spec)), &model);
        }
        let (healthy, index, nvlink_peers) =
            (gpu.health == Health::Healthy, gpu.info.index, gpu.info.nvlink_peers.clone());
        (
            uuid.to_owned(),
            Candidate { available, in_other_mode, healthy, off_limits, wrong_model, index, model, nvlink_peers },
        )
    };
    device_ids::count_by_gpu(request.available_ids).into_iter().map(candidate).collect()
}
