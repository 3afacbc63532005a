//! Admission, as a pure function. It takes a new pod and the GpuShare that its label `gpushare.dev/share` names. It
//! returns a JSON patch, or a [`Refusal`] that gives the cause and the fix.
//!
//! `gpu_containers` chooses the containers that get the GPU, and `init_containers` checks the init containers among them.
//! `containers` gives those their resource, `variables`, `compute_limit` and mounts. `sidecar` adds the sidecar, and
//! [`admit`] itself records the share in an annotation and sends the pod to gpushare's scheduler.
//! [`deletion`] reviews the deletion of a share, and an uninstall. [`warnings`] tries a workload's template in advance.
//!
//! Each step adds only what is missing, and relies on no marker of an earlier run. So a second run adds nothing, and a
//! pod that another webhook has changed, or that was copied from an admitted one, needs no special case.

mod compute_limit;
mod containers;
pub mod deletion;
mod gpu_containers;
mod init_containers;
mod patch;
mod refusal;
mod settings;
mod sidecar;
mod sidecar_resources;
mod variables;
pub mod warnings;

use gpushare_api::{
    names::{
        EVICTION_MARKER_RESOURCE, NOMINATED_GPUS_ANNOTATION, NOMINATED_NODE_ANNOTATION, PLANNED_GPU_ANNOTATION,
        QUARANTINED_ANNOTATION, RECORD_ANNOTATION, SHARE_LABEL,
    },
    pod,
    record::{AdmittedShare, Record},
};
use k8s_openapi::api::core::v1::{LimitRangeItem, Pod, PodSpec};
use kube::ResourceExt;

use self::patch::PatchBuilder;
pub use self::{patch::Admitted, refusal::Refusal, settings::Settings};

const DEFAULT_SCHEDULER: &str = "default-scheduler";

/// The objects of the pod's namespace that admission reads.
#[derive(Clone, Debug, Default)]
pub struct NamespaceObjects {
    /// The share that [`share_name`] names, if it exists.
    pub share: Option<AdmittedShare>,
    /// If it does not: the names of those that do.
    pub share_names: Vec<String>,
    /// The items of the namespace's LimitRanges.
    pub limits: Vec<LimitRangeItem>,
}

/// The share that the pod's label names. The API server has not validated this text yet.
pub fn share_name(pod: &Pod) -> Option<&str> {
    pod.labels().get(SHARE_LABEL).map(String::as_str)
}

pub fn admit(pod: &Pod, objects: &NamespaceObjects, settings: &Settings) -> Result<Admitted, Refusal> {
    let mut patch = PatchBuilder::of(pod);
    let share = match (share_name(pod), &objects.share) {
        (Some(name), None) => return Err(Refusal::share_not_found(name, &objects.share_names)),
        (name, share) => name.and(share.as_ref()),
    };
    // The API server's own validation will refuse a pod with no containers.
    let Some(spec) = pod.spec.as_ref().filter(|spec| !spec.containers.is_empty()) else { return Ok(patch.finish()) };

    let containers = gpu_containers::choose(pod, spec, share, settings, &mut patch)?;
    let shares_a_gpu = containers.iter().any(|container| container.shares_a_gpu);
    let record = shares_a_gpu.then(|| Record { share: share.cloned() });
    sidecar::check_reserved_names(&containers, shares_a_gpu)?;
    if share.is_none() {
        init_containers::check_amounts(&containers)?;
    }
    init_containers::warn_without_controller(pod, &containers, settings, &mut patch);
    write_record(pod, record, &mut patch)?;
    if shares_a_gpu {
        containers::patch_containers(pod, spec, &containers, share.map(|share| &share.spec), settings, &mut patch)?;
        // This comes last, because it shifts the init containers, which the operations above address by index.
        sidecar::add(spec, &objects.limits, &settings.sidecar, &mut patch);
    }
    if shares_a_gpu || pod::requests(pod, &settings.whole_gpu_resource).next().is_some() {
        add_scheduling(spec, settings, &mut patch);
        // These are all that admission ever removes. A new pod has them only if it was copied from another pod.
        for plan in
            [PLANNED_GPU_ANNOTATION, NOMINATED_NODE_ANNOTATION, NOMINATED_GPUS_ANNOTATION, QUARANTINED_ANNOTATION]
        {
            patch.remove(&["metadata", "annotations", plan]);
        }
    }
    Ok(patch.finish())
}

/// Placement and status trust the record, so a pod may bring only the one that it would be given anyway.
fn write_record(pod: &Pod, record: Option<Record>, patch: &mut PatchBuilder) -> Result<(), Refusal> {
    if pod.annotations().contains_key(RECORD_ANNOTATION) && (record.is_none() || Record::of(pod) != record) {
        return Err(Refusal::ForeignAnnotation { annotation: RECORD_ANNOTATION });
    }
    if let Some(record) = record {
        patch.add(&["metadata", "annotations", RECORD_ANNOTATION], serde_json::json!(record).to_string());
    }
    Ok(())
}

fn add_scheduling(spec: &PodSpec, settings: &Settings, patch: &mut PatchBuilder) {
    // The API server has already filled in the default scheduler's name.
    if let Some(name) = &settings.scheduler_name
        && spec.scheduler_name.as_deref().is_none_or(|own| own == DEFAULT_SCHEDULER)
    {
        patch.set(&["spec", "schedulerName"], name);
    }
    if let Some(name) = &settings.runtime_class_name {
        patch.add(&["spec", "runtimeClassName"], name);
    }
    if settings.gpu_operator {
        // The GPU Operator does not look at init containers, and any other container will do.
        for list in ["limits", "requests"] {
            patch.add(&["spec", "containers", "0", "resources", list, EVICTION_MARKER_RESOURCE], "0");
        }
    }
    for toleration in &settings.tolerations {
        if !spec.tolerations.iter().flatten().any(|own| own == toleration) {
            patch.append(&["spec", "tolerations"], toleration);
        }
    }
}
