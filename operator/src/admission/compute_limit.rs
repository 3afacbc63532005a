//! Gives a container its share's compute limit.
//!
//! A limit that is safe on every GPU is set as a plain value. Any other depends on the GPU, which is chosen later, and
//! a pod's `env` cannot change by then. So the variable refers to an annotation, which placement can still replace.
//! A share that bursts keeps its own limit beside that one, which then applies only to a process that cannot burst.

use gpushare_api::{
    GpuShareSpec,
    compute_limit::limit_for_any_gpu,
    names::{BURST_LIMIT_ENV, COMPUTE_LIMIT_ANNOTATION, COMPUTE_LIMIT_ENV},
    pod,
};
use serde_json::json;

use super::{gpu_containers::PodContainer, patch::PatchBuilder, variables};

pub fn set(container: &PodContainer, share: Option<&GpuShareSpec>, patch: &mut PatchBuilder) {
    let requested = share.and_then(GpuShareSpec::requested_compute_limit);
    let Some(requested) = requested.filter(|requested| limit_for_any_gpu(*requested) != *requested) else {
        let value = requested.map(|requested| requested.to_string());
        return variables::set(container, COMPUTE_LIMIT_ENV, value.as_deref(), patch);
    };
    match pod::variable(container.spec, COMPUTE_LIMIT_ENV) {
        None => {
            let source = json!({"fieldRef": {"fieldPath": pod::compute_limit_field_path()}});
            patch.append(&container.path(&["env"]), json!({"name": COMPUTE_LIMIT_ENV, "valueFrom": source}));
        }
        Some(own) if pod::reads_compute_limit_annotation(own) => {}
        Some(_) => return variables::warn_of_override(container, COMPUTE_LIMIT_ENV, patch),
    }
    if share.is_some_and(|share| share.compute_burst == Some(true)) {
        variables::set(container, BURST_LIMIT_ENV, Some(&requested.to_string()), patch);
    }
    // A copy of a bound pod brings the limit that was chosen for the original's GPU.
    patch.ensure(&["metadata", "annotations", COMPUTE_LIMIT_ANNOTATION], limit_for_any_gpu(requested).to_string());
}
