//! What the share controller keeps of a pod: its share, its node, and why it has not started.

use std::collections::HashMap;

use gpushare_api::{
    names::MEMORY_RESOURCE,
    pod::{self, WaitingState},
    reason::WaitingReason,
    record::{AdmittedShare, Record},
};
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};

/// The kubelet's reason for a container that waits for the init containers before it.
const INITIALIZING: &str = "PodInitializing";

#[derive(Debug, PartialEq)]
pub struct SharePod {
    pub uid: String,
    pub share: AdmittedShare,
    pub node: Option<String>,
    /// Why its GPU containers have not all started.
    pub waiting: Option<WaitingState>,
}

impl SharePod {
    /// `None` for a pod that has finished or is in no share.
    pub fn of(pod: &Pod) -> Option<Self> {
        if pod::has_ended(pod) || pod::requests(pod, MEMORY_RESOURCE).next().is_none() {
            return None;
        }
        let (node, no_status) = (pod.spec.as_ref()?.node_name.clone(), PodStatus::default());
        let status = pod.status.as_ref().unwrap_or(&no_status);
        Some(Self {
            uid: pod.metadata.uid.clone().unwrap_or_default(),
            share: Record::of(pod)?.share?,
            waiting: if node.is_some() { starting_state(pod, status) } else { Some(unscheduled_state(status)) },
            node,
        })
    }
}

fn unscheduled_state(status: &PodStatus) -> WaitingState {
    match status.conditions.iter().flatten().find(|condition| condition.type_ == "PodScheduled") {
        Some(refusal) => WaitingState::new(
            refusal.reason.as_deref().unwrap_or(WaitingReason::Pending.into()),
            pod::scheduling_cause(refusal.message.as_deref().unwrap_or_default()),
        ),
        None => WaitingState::new(WaitingReason::Pending.into(), "no scheduler has looked at the pod yet"),
    }
}

fn starting_state(pod: &Pod, status: &PodStatus) -> Option<WaitingState> {
    let inits = || status.init_container_statuses.iter().flatten();
    let statuses: HashMap<_, _> =
        inits().chain(status.container_statuses.iter().flatten()).map(|status| (&status.name, status)).collect();
    let waiting =
        pod::requests(pod, MEMORY_RESOURCE).find_map(|(container, _)| match statuses.get(&container.name) {
            Some(status) => container_state(status),
            None => Some(WaitingState::new(
                WaitingReason::Starting.into(),
                "the kubelet has not reported on the pod's containers yet",
            )),
        })?;
    let earlier = inits().filter_map(container_state).find(|earlier| earlier.reason != INITIALIZING);
    Some(earlier.filter(|_| waiting.reason == INITIALIZING).unwrap_or(waiting))
}

fn container_state(status: &ContainerStatus) -> Option<WaitingState> {
    let waiting = status.state.as_ref()?.waiting.as_ref()?;
    let message = waiting.message.as_ref().map(|message| format!("container {}: {message}", status.name));
    Some(WaitingState::new(
        waiting.reason.as_deref().unwrap_or(WaitingReason::Starting.into()),
        &message.unwrap_or_default(),
    ))
}
