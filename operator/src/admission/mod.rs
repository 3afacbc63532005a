//! Admission: a pure function from a pod to a JSON patch, or to a refusal that names its cause and cure.
//!
//! Each step adds what is missing and trusts no sign that it has been here before. So a second run adds nothing, and a
//! pod that another webhook has changed since, or that was copied from an admitted one, needs no special case.

mod choose;
mod compute_limit;
mod containers;
pub mod deletion;
mod patch;
mod refusal;
mod sidecar;
mod sidecar_resources;
mod variables;

use gpushare_api::{
    Size,
    names::{NOMINATED_NODE_ANNOTATION, PLANNED_GPU_ANNOTATION, RECORD_ANNOTATION, SHARE_LABEL},
    pod,
    record::{AdmittedShare, Record},
};
use k8s_openapi::api::core::v1::{LimitRangeItem, Pod, PodSpec, Toleration};
use kube::ResourceExt;
use serde::Deserialize;

use self::patch::Edits;
pub use self::{refusal::Refusal, sidecar::SidecarSettings};

const DEFAULT_SCHEDULER: &str = "default-scheduler";

/// What the chart's values say about admission.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Settings {
    pub whole_gpu_resource: String,
    pub scheduler_name: Option<String>,
    pub runtime_class_name: Option<String>,
    pub tolerations: Vec<Toleration>,
    pub shm_size: Size,
    pub sidecar: SidecarSettings,
}

/// What the pod's namespace holds.
#[derive(Clone, Debug, Default)]
pub struct Surroundings {
    /// The share that [`share_name`] names, if it exists.
    pub share: Option<AdmittedShare>,
    /// The items of the namespace's LimitRanges.
    pub limits: Vec<LimitRangeItem>,
}

#[derive(Debug)]
pub struct Admitted {
    pub patch: json_patch::Patch,
    pub warnings: Vec<String>,
}

/// The share that the pod asks to join. The API server has not checked this text yet.
pub fn share_name(pod: &Pod) -> Option<&str> {
    pod.labels().get(SHARE_LABEL).map(String::as_str)
}

pub fn admit(pod: &Pod, surroundings: &Surroundings, settings: &Settings) -> Result<Admitted, Refusal> {
    let mut edits = Edits::of(pod);
    let share = match (share_name(pod), &surroundings.share) {
        (Some(name), None) => return Err(Refusal::ShareNotFound { share: name.into() }),
        (name, share) => name.and(share.as_ref()),
    };
    // The API server refuses a pod with no containers next, in its own words.
    let Some(spec) = pod.spec.as_ref().filter(|spec| !spec.containers.is_empty()) else { return Ok(edits.finish()) };

    let members = choose::members(pod, spec, share, settings, &mut edits)?;
    let shares_a_gpu = members.iter().any(|member| member.shares_a_gpu);
    let record = shares_a_gpu.then(|| Record { share: share.cloned() });
    sidecar::check_its_place(&members, shares_a_gpu)?;
    write_record(pod, record, &mut edits)?;
    if shares_a_gpu {
        containers::equip(pod, spec, &members, share.map(|share| &share.spec), settings, &mut edits)?;
        // Last, because it moves the init containers that the edits above name by index.
        sidecar::add(spec, &surroundings.limits, &settings.sidecar, &mut edits);
    }
    if shares_a_gpu || pod::requests(pod, &settings.whole_gpu_resource).next().is_some() {
        direct_to_gpu_nodes(spec, settings, &mut edits);
        // All that is ever taken away: a new pod can only have the plans of the pod that it was copied from.
        for plan in [PLANNED_GPU_ANNOTATION, NOMINATED_NODE_ANNOTATION] {
            edits.remove(&["metadata", "annotations", plan]);
        }
    }
    Ok(edits.finish())
}

/// Placement and status believe the record, so a pod may bring only the one that it would be given.
fn write_record(pod: &Pod, record: Option<Record>, edits: &mut Edits) -> Result<(), Refusal> {
    if pod.annotations().contains_key(RECORD_ANNOTATION) && (record.is_none() || Record::of(pod) != record) {
        return Err(Refusal::ForeignAnnotation { annotation: RECORD_ANNOTATION });
    }
    if let Some(record) = record {
        edits.add(&["metadata", "annotations", RECORD_ANNOTATION], serde_json::json!(record).to_string());
    }
    Ok(())
}

fn direct_to_gpu_nodes(spec: &PodSpec, settings: &Settings, edits: &mut Edits) {
    // The API server has already filled in the default scheduler's name.
    if let Some(name) = &settings.scheduler_name
        && spec.scheduler_name.as_deref().is_none_or(|own| own == DEFAULT_SCHEDULER)
    {
        edits.set(&["spec", "schedulerName"], name);
    }
    if let Some(name) = &settings.runtime_class_name {
        edits.add(&["spec", "runtimeClassName"], name);
    }
    for toleration in &settings.tolerations {
        if !spec.tolerations.iter().flatten().any(|own| own == toleration) {
            edits.append(&["spec", "tolerations"], toleration);
        }
    }
}
