//! The `GpuNode` that each device plugin writes. Field comments become `kubectl explain`.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use crate::gpu::{Health, MAX_CONTEXTS, Mode, MpsState};
use crate::{
    compute_limit::{Chip, Safety},
    condition,
    gpu_settings::GpuSettings,
    reason::NodeReadyReason,
};

/// Condition: whether neighbours survive a killed pod on this node.
pub const KILL_PROTECTION: &str = "KillProtection";
/// Condition: whether the node's driver can share its GPUs, and what is known against it.
pub const SHARING: &str = "Sharing";
/// Condition, written by the operator: whether the keeper is the one that the installed chart describes.
pub const KEEPER_UP_TO_DATE: &str = "KeeperUpToDate";

/// What an administrator sets for single GPUs. The node as a whole is configured by its labels.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "gpushare.dev",
    version = "v1alpha1",
    kind = "GpuNode",
    status = "GpuNodeStatus",
    derive = "PartialEq",
    doc = "The GPUs of the node of the same name: their health, their free memory and who holds what. The node's \
           device plugin writes the status.",
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Healthy","type":"string","jsonPath":".status.summary.healthy"}"#,
    printcolumn = r#"{"name":"Free GiB","type":"string","jsonPath":".status.summary.freeGib"}"#,
    printcolumn = r#"{"name":"Tenants","type":"integer","jsonPath":".status.summary.tenants"}"#,
    printcolumn = r#"{"name":"Models","type":"string","jsonPath":".status.summary.models"}"#,
    printcolumn = r#"{"name":"Kept","type":"string","jsonPath":".status.summary.kept"}"#,
    printcolumn = r#"{"name":"Driver","type":"string","priority":1,"jsonPath":".status.driverVersion"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
pub struct GpuNodeSpec {
    /// The GPUs that are cordoned, drained or reserved. `kubectl gpushare cordon`, `drain` and `reserve` write this.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["index"]))]
    pub gpus: Vec<GpuSettings>,
}

impl GpuNodeSpec {
    /// The settings of the GPU with this index, which are the defaults if it has no entry.
    pub fn gpu(&self, index: u32) -> GpuSettings {
        self.gpus.iter().find(|gpu| gpu.index == index).cloned().unwrap_or(GpuSettings { index, ..Default::default() })
    }
}

/// The node's GPUs as its device plugin last saw them.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuNodeStatus {
    /// Ready: the node takes new pods. KillProtection: neighbours survive a killed pod. KeeperUpToDate: no
    /// replacement of the MPS keeper is waiting for the node's pods to leave. Sharing: the driver can share the GPUs;
    /// its message warns of known faults.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The version of the NVIDIA driver.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver_version: Option<String>,
    /// How the driver reaches a container: Runtime, CDI or Mounts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub injection: Option<String>,
    /// The one way in which GPUs are handed out, if the node's label gpushare.dev/mode or a driver that is too old
    /// for shares fixes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fixed_mode: Option<Mode>,
    /// In a large cluster: how old the usage figures here can be, and where live ones are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slow_usage: Option<SlowUsage>,
    /// The GPUs at a glance.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<Summary>,
    /// The GPUs, by index. One that has vanished stays here as Failed.
    #[serde(default)]
    pub gpus: Vec<Gpu>,
}

impl GpuNodeStatus {
    /// Whether pods may be bound to the node: its plugin is registered with the kubelet and is not stopping.
    pub fn is_open(&self) -> bool {
        condition::holds(&self.conditions, condition::READY)
    }

    /// Whether the operator has found no device plugin on the node. The rest of the status is then out of date.
    pub fn plugin_is_gone(&self) -> bool {
        let ready = condition::find(&self.conditions, condition::READY);
        ready.is_some_and(|ready| ready.reason.parse() == Ok(NodeReadyReason::PluginGone))
    }
}

/// Where a device plugin serves its GpuNode's `status.gpus` as they are at that moment, as JSON.
pub const GPUS_PATH: &str = "/gpus";

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SlowUsage {
    /// The time between two writes in which only usage has changed.
    pub interval_seconds: u64,
    /// The namespace of the device plugin's pod.
    pub namespace: String,
    /// The name of that pod.
    pub pod: String,
    /// The port on which it serves the live figures, at /gpus.
    pub port: u16,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    /// Healthy GPUs out of all, such as 3/4.
    pub healthy: String,
    /// The free GiB of each GPU, by index.
    pub free_gib: String,
    /// The number of containers that hold a GPU or a part of one.
    pub tenants: u32,
    /// The GPU models.
    pub models: String,
    /// The GPUs that are cordoned or kept for one namespace, by index, such as 0=cordoned,2=team-a.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub kept: String,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    /// The GPU's index on the node, as nvidia-smi shows it.
    pub index: u32,
    /// The GPU's UUID.
    pub uuid: String,
    /// The model's name.
    pub model: String,
    /// The CUDA compute capability, such as 9.0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_capability: Option<String>,
    /// The number of streaming multiprocessors.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub multiprocessors: Option<u32>,
    /// All of the GPU's memory.
    pub memory_mib: u64,
    /// The memory that shares can have. About 1 GiB is kept back for the driver, MPS and the health check.
    pub shareable_gib: u32,
    /// The shareable memory that no container holds, less externalGib.
    pub free_gib: u32,
    /// The memory in use by processes that have no share of this GPU, such as a program on the node itself. Rounded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub external_mib: u64,
    /// The shareable memory that is lost to those processes. No pod is placed in it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub external_gib: u32,
    /// Healthy: a kernel ran through MPS. Starting: not checked yet. Faulted: MPS is not working, and is being
    /// recovered. Failed: the hardware or its set-up is at fault. Containers start only on a Healthy GPU.
    pub health: Health,
    /// Why the GPU is not healthy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// Free, Shared or Whole: how the GPU is held now.
    pub mode: Mode,
    /// The state of the GPU's MPS daemon and server: Active, Fault or Down.
    pub mps: MpsState,
    /// The MPS contexts that the tenants have: one for each CUDA process.
    pub contexts: u32,
    /// The most MPS contexts that the GPU can have.
    pub max_contexts: u32,
    /// The part of the last second or so in which any kernel ran on the card, rounded. It is as old as usedMib.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub utilization_percent: Option<u32>,
    /// The GPU's faults and hardware failures in the last hour, counted since the device plugin started.
    #[serde(default, skip_serializing_if = "is_default")]
    pub recent_faults: u32,
    /// When the latest of them came.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_fault_time: Option<Time>,
    /// Faults have repeated, and the pod that causes them is not known yet. New pods prefer other GPUs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub faults_repeat: bool,
    /// The templates of the pods that were shown to fault this GPU: their controller's UID, and its revision if it has
    /// several. New pods from these are quarantined on any GPU.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub quarantined_templates: Vec<String>,
    /// True while the spec cordons or drains the GPU.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cordoned: bool,
    /// The namespace or share for which the GPU is kept. No one else's pod gets its free memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept_for: Option<KeptFor>,
    /// The indexes of the node's other GPUs that this one reaches over NVLink.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nvlink_peers: Vec<u32>,
    /// The containers that the kubelet has given this GPU or a part of it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tenants: Vec<Tenant>,
}

#[derive(Clone, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct KeptFor {
    /// The only namespace whose pods the GPU takes.
    pub namespace: String,
    /// With isolation PerShare: the only share whose pods it takes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<String>,
    /// Reservation: by the spec. Isolation: by a pod on it whose share asks for that.
    pub by: KeptBy,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum KeptBy {
    Reservation,
    Isolation,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Gpu {
    pub fn is_short_of_contexts(&self) -> bool {
        self.contexts >= crate::gpu::NEARLY_ALL_CONTEXTS
    }

    /// A plugin of release 0.1 reports neither field, so its GPUs count as unknown.
    pub fn chip(&self) -> Chip {
        let parse = |text: &str| {
            let (major, minor) = text.split_once('.')?;
            major.parse().ok().zip(minor.parse().ok())
        };
        Chip { compute_capability: self.compute_capability.as_deref().and_then(parse), sm_count: self.multiprocessors }
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Tenant {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub pod: String,
    /// The pod's UID.
    pub pod_uid: String,
    /// The container's name.
    pub container: String,
    /// The GpuShare that the pod was admitted to, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<String>,
    /// The container's share of the GPU's memory. Absent when it holds the whole GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit_gib: Option<u32>,
    /// The resource under which the container holds the whole GPU, if the node no longer offers that resource.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub former_resource: Option<String>,
    /// The cap in force on each process's streaming multiprocessors. Absent when the container holds the whole GPU, or
    /// sets a cap of its own that cannot be read from its pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_limit_percent: Option<u32>,
    /// True when that cap holds only while a neighbour is busy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub compute_burst: bool,
    /// Whether cuBLAS gives right answers under that cap on this GPU: Safe, Untested or Unsafe.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_limit_safety: Option<Safety>,
    /// Why the cap is not the one that was asked for, or is not known to be safe.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_limit_message: Option<String>,
    /// The GPU memory in use by all of the container's processes, rounded. It is a few seconds old, or as old as
    /// slowUsage says.
    pub used_mib: u64,
    /// The most GPU memory that the container was seen to use, rounded.
    pub peak_mib: u64,
    /// The part of the last ten seconds in which the container had work on the GPU, rounded. It is as old as usedMib,
    /// and absent if it is not measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub busy_percent: Option<u32>,
    /// The container's processes that have a CUDA context.
    pub processes: u32,
    /// Attached: every CUDA process goes through MPS. Outside: at least one does not. Idle: there is none.
    pub mps: Attachment,
    /// Suspect: it is on an MPS server of its own for now, because the GPU's faults repeated. Quarantined: its pod was
    /// shown to fault a GPU, or replaces one that was, and stays on a server of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quarantine: Option<Quarantine>,
    /// Why the container may not start: its pod bypassed gpushare's scheduler, and got a GPU that is cordoned or kept
    /// for others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocked: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum Quarantine {
    Suspect,
    Quarantined,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum Attachment {
    #[default]
    Idle,
    Attached,
    Outside,
}
