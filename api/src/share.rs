//! The `GpuShare` that users write. Field comments become `kubectl explain`.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Size, share_status::GpuShareStatus};

const PROCESS_FITS_CONTAINER: &str = "!has(self.memory) || !has(self.memoryPerProcess) \
    || type(self.memory) != string || type(self.memoryPerProcess) != string \
    || !isQuantity(self.memory) || !isQuantity(self.memoryPerProcess) \
    || !quantity(self.memoryPerProcess).isGreaterThan(quantity(self.memory))";

/// What each pod of the share gets. A change applies to pods created after it, never to running ones.
#[derive(Clone, CustomResource, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
#[kube(
    group = "gpushare.dev",
    version = "v1alpha1",
    kind = "GpuShare",
    namespaced,
    status = "GpuShareStatus",
    derive = "PartialEq",
    doc = "A slice of a GPU for each pod of this namespace that has the label gpushare.dev/share with this \
           share's name. Pods on one GPU compute at the same time, through CUDA MPS.",
    validation = Rule::new("size(self.metadata.name) <= 63")
        .message("metadata.name must have at most 63 characters, because pods name their share in a label"),
    printcolumn = r#"{"name":"Memory","type":"string","jsonPath":".spec.memory"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Running","type":"integer","jsonPath":".status.runningPods"}"#,
    printcolumn = r#"{"name":"Waiting","type":"integer","jsonPath":".status.waitingPods"}"#,
    printcolumn = r#"{"name":"Outdated","type":"integer","jsonPath":".status.outdatedPods"}"#,
    printcolumn = r#"{"name":"Pods","type":"string","jsonPath":".status.summary"}"#,
    printcolumn = r#"{"name":"Room","type":"integer","jsonPath":".status.roomForPods"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[x_kube(validation = Rule::new(PROCESS_FITS_CONTAINER)
    .field_path(".memoryPerProcess")
    .message("must not be more than memory, which is the limit of the whole container: lower it or raise memory"))]
#[serde(rename_all = "camelCase")]
pub struct GpuShareSpec {
    /// GPU memory for each GPU container, all of its processes together, such as 8Gi. It needs a unit and is rounded
    /// up to whole GiB. Each CUDA process spends up to about 0.6 GiB of it on its context.
    pub memory: Size,

    /// A hard limit for each CUDA process, such as 4Gi. Left out, any one process may take all of `memory`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_per_process: Option<Size>,

    /// The most of the GPU's streaming multiprocessors that one process may use, from 1 to 100. It is a cap, not a
    /// reservation; 100 means none. Under most caps cuBLAS gives wrong results on an H100 SXM or H200, so there it is
    /// lowered to the nearest safe one; 12, 25, 50 and 100 are safe. Left out, the chart's default applies, or no cap
    /// on an untested GPU of compute capability 9.0 or later. The status shows the cap in force.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub compute_limit_percent: Option<i32>,

    /// True: the pod may use all of the GPU's streaming multiprocessors while its neighbours are idle, and keeps to its
    /// compute limit while one is busy. Any limit is then safe, and is rounded down to the card's steps. A kernel whose
    /// blocks wait for each other can hang, unless it is launched as cooperative. Left out: false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_burst: Option<bool>,

    /// Normal, or Low: the kernels of a Low pod yield to those of its Normal neighbours. Left out: Normal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_priority: Option<ComputePriority>,

    /// Pack fills the fullest GPU that has room. Spread puts the share's pods on different GPUs where possible.
    /// SameGpu puts them all on one physical GPU. Left out: Pack.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placement: Option<Placement>,

    /// PerShare: no other share's pods run on this share's GPUs, so no one else's GPU fault reaches it. PerNamespace:
    /// only pods of this namespace run on them. Left out: None.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub isolation: Option<Isolation>,

    /// The GPU models that pods may run on, as whole words of the model's name in any letter case: H100 matches
    /// "NVIDIA H100 80GB HBM3", and A10 does not match an A100. Left out: any model.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(max = 64), regex(pattern = "[A-Za-z0-9]")))]
    pub gpu_models: Vec<String>,

    /// The names of the containers that get the GPU. An init container uses the share of a container after it, and
    /// books no more. Left out: the pod's default container, else its first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(max = 63), regex(pattern = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")))]
    pub containers: Vec<String>,

    /// How Python starts child processes. A forked child cannot use CUDA once its parent has. Auto repairs a child
    /// that needs the GPU, and may do so ahead of need. Strict is as Auto, but never repairs on a guess. Always makes
    /// spawn the default. Never leaves Python alone. Left out: Auto.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub python_spawn: Option<PythonSpawn>,

    /// Whether vLLM, SGLang, JAX, TensorFlow and CuPy get memory defaults that fit the share. Left out: true, unless
    /// pythonSpawn is Never.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub engine_sizing: Option<bool>,

    /// The size of the pod's private /dev/shm, such as 2Gi, unless the pod mounts its own. What is stored there counts
    /// as the container's host memory. Left out, the chart's default applies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shm_size: Option<Size>,
}

impl GpuShareSpec {
    /// A share of `memory` with every other field left out.
    pub fn of(memory: Size) -> Self {
        Self {
            memory,
            memory_per_process: None,
            compute_limit_percent: None,
            compute_burst: None,
            compute_priority: None,
            placement: None,
            isolation: None,
            gpu_models: Vec::new(),
            containers: Vec::new(),
            python_spawn: None,
            engine_sizing: None,
            shm_size: None,
        }
    }

    /// The field `computeLimitPercent`, which the CRD keeps between 1 and 100.
    pub fn requested_compute_limit(&self) -> Option<u32> {
        self.compute_limit_percent.map(i32::unsigned_abs)
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum ComputePriority {
    #[default]
    Normal,
    Low,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum Placement {
    #[default]
    Pack,
    Spread,
    SameGpu,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Hash, JsonSchema, PartialEq, Serialize)]
pub enum Isolation {
    #[default]
    None,
    PerShare,
    PerNamespace,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum PythonSpawn {
    #[default]
    Auto,
    Always,
    Never,
    Strict,
}
