//! Sets a container's environment variables, and never replaces one that the container sets itself.

use gpushare_api::pod;
use k8s_openapi::api::core::v1::Container;
use serde_json::json;

use super::{choose::Member, patch::Edits};

/// The container's own setting stays, with a warning if it is not `value`.
pub fn set(member: &Member, name: &str, value: Option<&str>, edits: &mut Edits) {
    match (own_value(member.container, name), value) {
        (None, Some(value)) => edits.append(&member.path(&["env"]), json!({"name": name, "value": value})),
        (own @ Some(_), _) if own != value => warn_of_override(member, name, edits),
        _ => {}
    }
}

pub fn warn_of_override(member: &Member, name: &str, edits: &mut Edits) {
    let container = &member.container.name;
    edits.warn(format!("the container {container:?} sets {name} itself, which overrides gpushare's setting"));
}

/// A variable that is set through `valueFrom` reads as empty.
pub fn own_value<'a>(container: &'a Container, name: &str) -> Option<&'a str> {
    Some(pod::variable(container, name)?.value.as_deref().unwrap_or_default())
}
