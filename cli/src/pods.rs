//! What `top` and `doctor` both read from a pod: whether it requests a GPU, and why it is not running.

use gpushare_api::{
    names::{MEMORY_RESOURCE, WHOLE_RESOURCE},
    pod::{self, WaitingState},
    record::Record,
};
use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod};

pub const SCHEDULER: &str = "gpushare";
/// The chart can offer whole GPUs under this name too. Only the pod's scheduler then tells whether gpushare serves it.
const NVIDIA_RESOURCE: &str = "nvidia.com/gpu";

pub fn asks_for_gpu(pod: &Pod) -> bool {
    let asks_for = |resource| pod::requests(pod, resource).next().is_some();
    asks_for(MEMORY_RESOURCE) || asks_for(WHOLE_RESOURCE) || scheduler(pod) == SCHEDULER
}

pub fn asks_for_whole_gpu(container: &Container) -> bool {
    [WHOLE_RESOURCE, NVIDIA_RESOURCE].iter().any(|resource| pod::amount(container, resource) > 0)
}

pub fn scheduler(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.scheduler_name.as_deref()).unwrap_or_default()
}

pub fn node(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub fn share(pod: &Pod) -> Option<String> {
    Some(Record::of(pod)?.share?.name)
}

pub fn statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists = pod.status.iter().flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    lists.flatten().flatten()
}

/// The reasons of a [`WaitingState`] that is a normal step in a pod's start.
pub const STARTING: &str = "Starting";
pub const NOT_SCHEDULED: &str = "NotScheduled";

pub fn waiting_state(pod: &Pod) -> Option<WaitingState> {
    let held = |reason: &str, message: String| Some(WaitingState { reason: reason.into(), message });
    let status = pod.status.clone().unwrap_or_default();
    if node(pod).is_none() {
        return match status.conditions.into_iter().flatten().find(|condition| condition.type_ == "PodScheduled") {
            Some(refusal) => held(
                refusal.reason.as_deref().unwrap_or_default(),
                pod::scheduling_cause(&refusal.message.unwrap_or_default()).into(),
            ),
            None => held(NOT_SCHEDULED, format!("the scheduler {:?} has not looked at the pod", scheduler(pod))),
        };
    }
    let stuck = statuses(pod).find_map(|container| {
        let waiting = container.state.as_ref()?.waiting.as_ref()?;
        let reason = waiting.reason.as_deref().filter(|r| !["PodInitializing", "ContainerCreating"].contains(r))?;
        held(reason, format!("container {}: {}", container.name, waiting.message.as_deref().unwrap_or(reason)))
    });
    match status.phase.as_deref() {
        Some("Running") => stuck.or_else(|| crashed_again(pod)),
        Some("Succeeded") => stuck,
        Some("Failed") => held(
            status.reason.as_deref().unwrap_or("Failed"),
            status.message.unwrap_or_else(|| "a container exited with an error".into()),
        ),
        _ => stuck.or_else(|| held(STARTING, "its containers are being created".into())),
    }
}

/// For a part of each back-off, the kubelet still reports the container's exit and not its wait.
fn crashed_again(pod: &Pod) -> Option<WaitingState> {
    let mut restarted =
        statuses(pod).filter(|status| status.restart_count > 0 && pod.metadata.deletion_timestamp.is_none());
    restarted.find_map(|status| {
        let end = status.state.as_ref()?.terminated.as_ref().filter(|end| end.exit_code != 0)?;
        let message = format!("container {}: it has exited again, with code {}", status.name, end.exit_code);
        Some(WaitingState::new("CrashLoopBackOff", &message))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn the_reason_is_that_of_the_first_container_with_a_real_problem() {
        let reason = |node: Value, status: Value| {
            let pod = from_value(json!({"spec": {"nodeName": node}, "status": status})).unwrap();
            waiting_state(&pod).map(|waiting_state| waiting_state.reason).unwrap_or_default()
        };
        let waiting = |reason| json!([{"name": "c", "state": {"waiting": {"reason": reason}}}]);
        let refused = json!({"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]});
        let no_image =
            json!({"initContainerStatuses": waiting("PodInitializing"), "containerStatuses": waiting("ErrImagePull")});
        assert_eq!(reason(Value::Null, json!({})), NOT_SCHEDULED);
        assert_eq!(reason(Value::Null, refused), "Unschedulable");
        assert_eq!(reason(json!("n"), json!({"containerStatuses": waiting("PodInitializing")})), STARTING);
        assert_eq!(reason(json!("n"), no_image), "ErrImagePull");
        assert_eq!(reason(json!("n"), json!({"phase": "Failed", "reason": "Evicted"})), "Evicted");
        assert_eq!(reason(json!("n"), json!({"phase": "Running"})), "");
        let crashed = json!([{"name": "c", "restartCount": 1, "state": {"terminated": {"exitCode": 1}}}]);
        assert_eq!(reason(json!("n"), json!({"phase": "Running", "containerStatuses": crashed})), "CrashLoopBackOff");
    }
}
