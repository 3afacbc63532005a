//! Sets a container's environment variables, and never replaces one that the container sets itself.

use gpushare_api::pod;
use k8s_openapi::api::core::v1::Container;
use serde_json::json;

use super::{gpu_containers::PodContainer, patch::PatchBuilder};

/// The container's own setting stays, with a warning if it is not `value`.
pub fn set(container: &PodContainer, name: &str, value: Option<&str>, patch: &mut PatchBuilder) {
    match (own_value(container.spec, name), value) {
        (None, Some(value)) => patch.append(&container.path(&["env"]), json!({"name": name, "value": value})),
        (own @ Some(_), _) if own != value => warn_of_override(container, name, patch),
        _ => {}
    }
}

pub fn warn_of_override(container: &PodContainer, name: &str, patch: &mut PatchBuilder) {
    let container = &container.spec.name;
    patch.warn(format!("the container {container:?} sets {name} itself, which overrides gpushare's setting"));
}

/// A variable that is set through `valueFrom` reads as empty.
pub fn own_value<'a>(container: &'a Container, name: &str) -> Option<&'a str> {
    Some(pod::variable(container, name)?.value.as_deref().unwrap_or_default())
}
