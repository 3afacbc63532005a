//! The chart's values that concern admission. The chart passes them as JSON, in the flag `--admission`.

use gpushare_api::Size;
use k8s_openapi::api::core::v1::{ResourceRequirements, Toleration};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Settings {
    pub whole_gpu_resource: String,
    pub scheduler_name: Option<String>,
    pub runtime_class_name: Option<String>,
    #[serde(default)]
    pub gpu_operator: bool,
    pub tolerations: Vec<Toleration>,
    pub shm_size: Size,
    pub sidecar: SidecarSettings,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct SidecarSettings {
    pub image: String,
    pub image_pull_policy: String,
    pub resources: ResourceRequirements,
}
