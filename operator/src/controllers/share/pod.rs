//! What the share controller keeps of a pod: its share, its controller, its node, and why it has not started.

use std::collections::HashMap;

use gpushare_api::{
    names::{MEMORY_RESOURCE, NOMINATED_NODE_ANNOTATION},
    pod::{self, WaitingState},
    reason::WaitingReason,
    record::{AdmittedShare, Record},
};
use k8s_openapi::{
    api::core::v1::{ContainerStatus, Pod, PodStatus},
    jiff::Timestamp,
};
use kube::ResourceExt;

/// The kubelet's reason for a container that waits for the init containers before it.
const INITIALIZING: &str = "PodInitializing";

#[derive(Debug, PartialEq)]
pub struct SharePod {
    pub uid: String,
    pub share: AdmittedShare,
    pub node: Option<String>,
    /// Why its GPU containers have not all started.
    pub waiting: Option<WaitingState>,
    /// How many of its containers hold the share at once.
    pub containers: u32,
    /// The UID of its controller.
    pub controller: Option<String>,
    pub created: Option<Timestamp>,
    pub is_terminating: bool,
    /// The scheduler has found no node for it, and no pod is being evicted for it.
    pub is_unschedulable: bool,
}

impl SharePod {
    /// `None` for a pod that has finished or is in no share.
    pub fn of(pod: &Pod) -> Option<Self> {
        if pod::has_ended(pod) || pod::requests(pod, MEMORY_RESOURCE).next().is_none() {
            return None;
        }
        let (node, no_status) = (pod.spec.as_ref()?.node_name.clone(), PodStatus::default());
        let status = pod.status.as_ref().unwrap_or(&no_status);
        let waiting = if node.is_some() { starting_state(pod, status) } else { Some(unscheduled_state(status)) };
        let lasting = pod::requests(pod, MEMORY_RESOURCE).filter(|(container, _)| !pod::is_plain_init(pod, container));
        let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
        let is_nominated =
            status.nominated_node_name.is_some() || pod.annotations().contains_key(NOMINATED_NODE_ANNOTATION);
        Some(Self {
            uid: pod.metadata.uid.clone().unwrap_or_default(),
            share: Record::of(pod)?.share?,
            containers: lasting.count().max(1) as u32,
            controller: controller.map(|owner| owner.uid.clone()),
            created: pod.creation_timestamp().map(|time| time.0),
            is_terminating: pod.metadata.deletion_timestamp.is_some(),
            is_unschedulable: !is_nominated
                && waiting.as_ref().is_some_and(|waiting| waiting.reason == "Unschedulable"),
            waiting,
            node,
        })
    }

    /// Whether the GPUs of the nodes that the pod may run on are full. Those of other nodes need not be.
    pub fn lacks_room(&self) -> bool {
        let says = |words| self.waiting.as_ref().is_some_and(|waiting| waiting.message.contains(words));
        self.is_unschedulable && (says("no GPU has room") || says("Insufficient gpushare.dev/"))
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
    if pod::running_share_init(pod).is_some() {
        return None;
    }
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
