//! What the operator reports of a `GpuShare`. Field comments become `kubectl explain`.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    compute_limit::Safety,
    node::{Attachment, Gpu, Tenant},
};

/// The most entries in each list of a status, which keeps it small however many pods the share has.
pub const MAX_LISTED: usize = 50;

/// Which pods are on which GPU, why any is waiting or refused, and how much room is left.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuShareStatus {
    /// The generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready is true when no pod of the share is refused, waiting, on an unhealthy GPU, outside MPS or under an unsafe
    /// compute cap, and a GPU could take one.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The number of pods whose GPU containers have started.
    #[serde(default)]
    pub running_pods: u32,
    /// The number of pods that wait for a GPU or for a container to start.
    #[serde(default)]
    pub waiting_pods: u32,
    /// The number of pods that were admitted with older settings. They keep those until they are replaced.
    #[serde(default)]
    pub outdated_pods: u32,
    /// The first few running pods at a glance, each with its node and the index of its GPU there.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub summary: String,
    /// The most memory that a new pod of the share could get on one GPU now, whatever the quota. It leaves out GPUs
    /// that are unhealthy, cordoned or kept for others, and those that the share's settings rule out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub largest_free_gib: Option<u32>,
    /// The most memory that a GPU of a model that the share allows could give if it were empty. It leaves out GPUs
    /// that are cordoned or reserved for another namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub largest_possible_gib: Option<u32>,
    /// How many more pods of the share fit on the GPUs and in the quota now. Room on the GPUs is rounded down to 10,
    /// 20, 50 or 100 pods. Other shares may take the same room. It is a few seconds old, and minutes in a large cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub room_for_pods: Option<u32>,
    /// What limits roomForPods: Gpus, Quota or IsolatedGpus.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub room_limited_by: Option<RoomLimit>,
    /// The namespace's ResourceQuota that has the least GPU memory left. Quotas with scopes are left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quota: Option<MemoryQuota>,
    /// For a share with isolation: the GPUs that the namespace's shares keep from others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub isolated_gpus: Option<IsolatedGpus>,
    /// The GPU containers of up to 50 running pods, those in trouble first. `kubectl gpushare top` lists them all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<RunningPod>,
    /// Up to 50 waiting pods.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiting: Vec<WaitingPod>,
    /// Up to 10 workloads whose pods of this share are refused, or whose rolling update cannot finish.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blocked_workloads: Vec<BlockedWorkload>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum RoomLimit {
    #[default]
    Gpus,
    Quota,
    IsolatedGpus,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MemoryQuota {
    /// The ResourceQuota's name.
    pub name: String,
    /// What all pods of the namespace ask for.
    pub used_gib: u32,
    /// The most that they may ask for.
    pub hard_gib: u32,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct IsolatedGpus {
    /// How many they keep now.
    pub used: u32,
    /// The most that they may keep. Absent if there is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hard: Option<u32>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct BlockedWorkload {
    /// The workload's kind, such as Deployment. A CronJob appears as its Jobs.
    pub kind: String,
    /// The workload's name.
    pub name: String,
    /// PodsRefused, RolloutStuck or QuotaExceeded. AwaitingRetry: the cause has gone, and the workload's controller
    /// has not tried again yet.
    pub reason: String,
    /// The cause in full, and its cure.
    pub message: String,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RunningPod {
    /// The pod's name.
    pub name: String,
    /// The GPU container's name. A pod with several has an entry for each.
    pub container: String,
    /// The node's name.
    pub node: String,
    /// The UUID of the GPU that the kubelet gave the container.
    pub gpu: String,
    /// The GPU's model.
    pub model: String,
    /// The container's share of the GPU's memory.
    pub limit_gib: u32,
    /// The cap in force on each process's streaming multiprocessors.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_limit_percent: Option<u32>,
    /// True when that cap holds only while a neighbour is busy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub compute_burst: bool,
    /// Whether cuBLAS gives right answers under that cap on this GPU: Safe, Untested or Unsafe.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_limit_safety: Option<Safety>,
    /// Why the cap is not the one that was asked for, or is not known to be safe.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_limit_message: Option<String>,
    /// The GPU memory in use by all of the container's processes, rounded. It is up to half a minute old, and
    /// minutes in a large cluster.
    pub used_mib: u64,
    /// The most GPU memory that the container was seen to use, rounded.
    pub peak_mib: u64,
    /// The part of the last ten seconds in which the container had work on the GPU, rounded. It is as old as usedMib,
    /// and absent if it is not measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub busy_percent: Option<u32>,
    /// Attached: every CUDA process goes through MPS. Outside: at least one does not. Idle: there is none.
    pub mps: Attachment,
    /// True when the pod was admitted with older settings.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub outdated: bool,
    /// What is wrong with the container or its GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

impl RunningPod {
    /// The entry of a share's container on `gpu`, with no problem noted. `None` for a container with a whole GPU.
    pub fn of(node: &str, gpu: &Gpu, tenant: &Tenant) -> Option<Self> {
        Some(Self {
            name: tenant.pod.clone(),
            container: tenant.container.clone(),
            node: node.into(),
            gpu: gpu.uuid.clone(),
            model: gpu.model.clone(),
            limit_gib: tenant.limit_gib?,
            compute_limit_percent: tenant.compute_limit_percent,
            compute_limit_safety: tenant.compute_limit_safety,
            compute_limit_message: tenant.compute_limit_message.clone(),
            compute_burst: tenant.compute_burst,
            busy_percent: tenant.busy_percent,
            used_mib: tenant.used_mib,
            peak_mib: tenant.peak_mib,
            mps: tenant.mps,
            outdated: false,
            problem: None,
        })
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WaitingPod {
    /// The pod's name.
    pub name: String,
    /// The node, once the pod has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The cause in one word, from the scheduler or the kubelet, such as Unschedulable or ImagePullBackOff.
    pub reason: String,
    /// The cause in full.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}
