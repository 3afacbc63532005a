//! What an administrator sets for one GPU, in its GpuNode's spec. Field comments become `kubectl explain`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuSettings {
    /// The GPU's index on the node, as in status.gpus.
    #[schemars(range(max = 255))]
    pub index: u32,
    /// True: the GPU takes no new pods. Those on it keep running.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cordoned: bool,
    /// True: the GPU takes no new pods, and the operator evicts those on it, within their disruption budgets.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drain: bool,
    /// A namespace: the GPU takes new pods only from there. Other namespaces' pods on it keep running.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), regex(pattern = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub reserved_for: Option<String>,
}

impl GpuSettings {
    /// Whether the GPU takes no new pod at all. A drain implies a cordon.
    pub fn is_closed(&self) -> bool {
        self.cordoned || self.drain
    }

    /// Whether the GPU takes a new pod of this namespace.
    pub fn admits(&self, namespace: &str) -> bool {
        !self.is_closed() && self.reserved_for.as_ref().is_none_or(|reserved| reserved == namespace)
    }
}
