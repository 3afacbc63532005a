//! Reads a pod: the GPU resources and variables of its containers, and whether the kubelet has admitted it.

use k8s_openapi::api::core::v1::{Container, EnvVar, Pod};

use crate::{
    GpuShareSpec, gpu_model,
    names::{COMPUTE_LIMIT_ANNOTATION, DEFAULT_CONTAINER_ANNOTATION, GPU_MODELS_ANNOTATION, PLANNED_GPU_ANNOTATION},
};

/// As in a share's `gpuModels`.
pub const MAX_MODELS: usize = 16;
const MAX_MESSAGE_CHARS: usize = 600;

/// Why a pod is not running, in the words of its scheduler or its kubelet.
#[derive(Clone, Debug, PartialEq)]
pub struct WaitingState {
    pub reason: String,
    pub message: String,
}

impl WaitingState {
    pub fn new(reason: &str, message: &str) -> Self {
        Self { reason: reason.into(), message: printable(message) }
    }
}

/// Messages quote users' text and are printed in a terminal, so this shortens them and replaces control characters.
pub fn printable(message: &str) -> String {
    message.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_MESSAGE_CHARS).collect()
}

/// The causes in a scheduler's `PodScheduled` message. It leaves out the opening count of nodes, and the closing remarks
/// on resource claims and on Kubernetes' own preemption. A cause keeps its count of nodes unless it holds for all.
pub fn scheduling_cause(message: &str) -> &str {
    let opening = message.strip_prefix("0/").and_then(|rest| rest.split_once(" nodes are available: "));
    let Some((nodes, causes)) = opening else { return message };
    let remarks = [". no new claims to deallocate", ". preemption: "].iter().filter_map(|remark| causes.find(remark));
    let causes = causes[..remarks.min().unwrap_or(causes.len())].trim_end_matches('.');
    causes.strip_prefix(nodes).and_then(|rest| rest.strip_prefix(" node(s) where ")).unwrap_or(causes)
}

/// Every container of the pod, in the order in which the kubelet allocates devices.
pub fn containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers))
}

/// The container that gets a share unless the share or the pod's resources name others: the one that the pod names as
/// its default, else the first that is not a service mesh's proxy. A mesh puts its proxy first in the pod.
pub fn default_container(pod: &Pod) -> Option<&Container> {
    const MESH_PROXIES: [&str; 5] =
        ["istio-proxy", "linkerd-proxy", "kuma-sidecar", "consul-dataplane", "envoy-sidecar"];
    let regular = &pod.spec.as_ref()?.containers;
    let named = pod.metadata.annotations.as_ref().and_then(|all| all.get(DEFAULT_CONTAINER_ANNOTATION));
    containers(pod)
        .find(|container| Some(&container.name) == named)
        .or_else(|| regular.iter().find(|container| !MESH_PROXIES.contains(&container.name.as_str())))
        .or(regular.first())
}

/// How many of an extended resource the container asks for.
pub fn amount(container: &Container, resource: &str) -> u32 {
    let limit = container.resources.as_ref().and_then(|resources| resources.limits.as_ref()?.get(resource));
    // The API server spells whole numbers below 1000 plainly. Anything else is more than any GPU or node has.
    limit.map_or(0, |quantity| quantity.0.parse().unwrap_or(u32::MAX))
}

/// The containers that ask for an extended resource, each with its amount.
pub fn requests<'a>(pod: &'a Pod, resource: &'a str) -> impl Iterator<Item = (&'a Container, u32)> {
    containers(pod).map(|container| (container, amount(container, resource))).filter(|(_, amount)| *amount > 0)
}

/// Whether the container is an init container that exits before the next one starts, and not a sidecar.
pub fn is_plain_init(pod: &Pod, container: &Container) -> bool {
    let mut inits = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
    container.restart_policy.as_deref() != Some("Always") && inits.any(|init| init.name == container.name)
}

/// The most that the pod holds at once of what each container takes `amount` of. The kubelet reuses a plain init
/// container's devices for the containers after it.
pub fn peak(pod: &Pod, amount: impl Fn(&Container) -> u32) -> u32 {
    let inits = pod.spec.as_ref().and_then(|spec| spec.init_containers.as_ref()).map_or(0, Vec::len);
    let (mut held, mut most) = (0u32, 0);
    for (index, container) in containers(pod).enumerate() {
        let now = held.saturating_add(amount(container));
        most = most.max(now);
        if index >= inits || container.restart_policy.as_deref() == Some("Always") {
            held = now;
        }
    }
    most
}

/// The GPU models that the pod accepts, normalized by [`gpu_model`]: its share's, or else those in its annotation. Empty
/// stands for any.
pub fn gpu_models(pod: &Pod, share: Option<&GpuShareSpec>) -> Vec<String> {
    if let Some(share) = share.filter(|share| !share.gpu_models.is_empty()) {
        return share.gpu_models.iter().map(|model| gpu_model::normalize(model)).collect();
    }
    let text = pod.metadata.annotations.as_ref().and_then(|annotations| annotations.get(GPU_MODELS_ANNOTATION));
    let models = text.into_iter().flat_map(|text| text.split(',')).map(gpu_model::normalize);
    models.filter(|model| !model.trim().is_empty()).take(MAX_MODELS).collect()
}

/// The UUIDs of the GPUs that placement chose for the pod. [`crate::plan::Plan`] also tells which is shared.
pub fn planned_gpus(pod: &Pod) -> impl Iterator<Item = &str> {
    let plan = pod.metadata.annotations.as_ref().and_then(|annotations| annotations.get(PLANNED_GPU_ANNOTATION));
    plan.into_iter().flat_map(|plan| plan.split(','))
}

/// The downward API's path to [`COMPUTE_LIMIT_ANNOTATION`].
pub fn compute_limit_field_path() -> String {
    format!("metadata.annotations['{COMPUTE_LIMIT_ANNOTATION}']")
}

/// Whether the variable takes its value from [`COMPUTE_LIMIT_ANNOTATION`].
pub fn reads_compute_limit_annotation(variable: &EnvVar) -> bool {
    let field = variable.value_from.as_ref().and_then(|source| source.field_ref.as_ref());
    field.is_some_and(|field| field.field_path == compute_limit_field_path())
}

/// The container's setting of a variable. The last one wins.
pub fn variable<'a>(container: &'a Container, name: &str) -> Option<&'a EnvVar> {
    container.env.iter().flatten().rfind(|variable| variable.name == name)
}

/// The plain init container that is running now, if it has a share.
pub fn running_share_init(pod: &Pod) -> Option<&Container> {
    let statuses = pod.status.as_ref()?.init_container_statuses.as_ref()?;
    let is_running = |container: &Container| {
        let status = statuses.iter().find(|status| status.name == container.name);
        status.is_some_and(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()))
    };
    let mut sharing = requests(pod, crate::names::MEMORY_RESOURCE).map(|(container, _)| container);
    sharing.find(|container| is_plain_init(pod, container) && is_running(container))
}

/// Whether the pod's phase is final.
pub fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

/// Whether the kubelet may still have to choose this bound pod's devices.
pub fn is_unallocated(pod: &Pod) -> bool {
    !has_ended(pod) && pod.status.as_ref().is_none_or(|status| status.start_time.is_none())
}

/// Names what the pod was made from, so that its replacements have the same name until their definition changes. A
/// ReplicaSet or a Job has one template for life, and a StatefulSet or a DaemonSet labels each revision.
pub fn template(pod: &Pod) -> String {
    let controller = pod.metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
    let revision = pod.metadata.labels.as_ref().and_then(|labels| labels.get("controller-revision-hash"));
    match (controller, revision) {
        (Some(controller), Some(revision)) => format!("{}/{revision}", controller.uid),
        (Some(controller), None) => controller.uid.clone(),
        (None, _) => pod.metadata.uid.clone().unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_causes_are_left_of_a_schedulers_message() {
        let preemption = "preemption: 0/3 nodes are available: 3 Preemption is not helpful for scheduling.";
        for remarks in [String::new(), format!(" {preemption}"), format!(" no new claims to deallocate, {preemption}")]
        {
            for (causes, left) in [
                ("3 node(s) where no GPU has room (wait)", "no GPU has room (wait)"),
                ("3 Insufficient cpu", "3 Insufficient cpu"),
                ("1 node(s) where a (b), 2 node(s) had a taint", "1 node(s) where a (b), 2 node(s) had a taint"),
            ] {
                assert_eq!(scheduling_cause(&format!("0/3 nodes are available: {causes}.{remarks}")), left);
            }
        }
        assert_eq!(scheduling_cause("another scheduler's words."), "another scheduler's words.");
    }
}
