//! Why a pod does not fit on a node, and the message that gives the cause and the fix.

use gpushare_api::names::{ENABLED_LABEL, GPU_MODELS_ANNOTATION, MAX_ISOLATED_GPUS_LABEL, MODE_LABEL};
use gpushare_api::share::Isolation;

use crate::request::GpuRequest;

/// Ordered by how near the pod came to fitting, the nearest last. A node reports the nearest of its GPUs' errors.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum FitError {
    NotEnabled,
    FixedMode,
    WrongModel,
    TooFewGpus,
    MixedModels,
    TooSmall,
    ShareIsElsewhere,
    NotServing,
    Unhealthy,
    /// The GPU is cordoned or reserved for others, and has no room either.
    OffLimits,
    NoWholeGpu,
    NoRoom,
    ExternalMemory,
    NoContexts,
    ShareGpuFull,
    ReservedForOthers,
    Cordoned,
    IsolatedByOthers,
    NoGpuToItself,
    IsolationLimit,
    UnlocatedPod,
    Preempting,
    OthersFirst,
}

impl FitError {
    /// The scheduler puts a count of nodes before this text. `largest` is the most GiB that a GPU of those nodes could
    /// give. The text has no figure that changes as pods come and go, since each new text costs a write to the pod and
    /// an event.
    pub fn explain(self, request: &GpuRequest, largest: u32) -> String {
        let (cause, cure) = self.cause_and_cure(request, largest);
        format!("node(s) where {cause} ({cure})")
    }

    /// With the caller's cure, which moves pods, in place of the usual one.
    pub fn explain_with(self, request: &GpuRequest, cure: &str) -> String {
        let cause = match self {
            Self::Preempting => "pods are terminating".into(),
            _ => self.cause_and_cure(request, 0).0,
        };
        format!("node(s) where {cause} ({cure})")
    }

    /// Whether taking pods off a GPU could cure it.
    pub fn is_caused_by_pods(self) -> bool {
        (Self::NoWholeGpu..=Self::IsolationLimit).contains(&self)
    }

    fn cause_and_cure(self, request: &GpuRequest, largest: u32) -> (String, String) {
        let GpuRequest { gib, whole, namespace, .. } = request;
        let models = || request.models.iter().map(|model| model.trim()).collect::<Vec<_>>().join(" or ");
        let models_field = match request.share {
            Some(_) => "the share's gpuModels".to_owned(),
            None => format!("the pod's annotation {GPU_MODELS_ANNOTATION}"),
        };
        match self {
            Self::NotEnabled => ("gpushare offers no GPU".into(), format!("label GPU nodes {ENABLED_LABEL}=true")),
            Self::FixedMode => (
                format!("the label {MODE_LABEL} allows no {}", if *gib > 0 { "shares" } else { "whole GPUs" }),
                "change or remove that label; a node without it has a driver too old for shares".into(),
            ),
            Self::WrongModel => (
                format!("no GPU is of the model {}", models()),
                format!("set {models_field} to a model that kubectl get gpunodes shows, and recreate the pod"),
            ),
            Self::TooFewGpus => {
                ("there are fewer GPUs than the pod needs".into(), "ask for fewer, or add a larger node".into())
            }
            Self::MixedModels => (
                "too few GPUs are of one model".into(),
                "the GPUs of one container must be: ask for fewer, or add a node that has enough of one model".into(),
            ),
            Self::TooSmall if !request.models.is_empty() => (
                format!("no GPU of the model {} is large enough for {gib} GiB", models()),
                format!(
                    "the largest can give {largest} GiB: allow a larger model in {models_field}, or lower the memory, \
                     and recreate the pod"
                ),
            ),
            Self::TooSmall => (
                format!("no GPU is large enough for {gib} GiB"),
                format!(
                    "the largest can give {largest} GiB: lower the memory and recreate the pod, or add a larger GPU"
                ),
            ),
            Self::OffLimits => (
                "the suitable GPUs are cordoned or reserved for other namespaces".into(),
                "kubectl gpushare top shows which: an administrator can uncordon or unreserve one, or add GPUs".into(),
            ),
            Self::Cordoned => (
                "a GPU with room is cordoned".into(),
                "wait for other GPUs to have room, or until an administrator runs kubectl gpushare uncordon".into(),
            ),
            Self::ReservedForOthers => (
                "a GPU with room is reserved for another namespace".into(),
                "wait for other GPUs to have room, or ask an administrator for kubectl gpushare unreserve".into(),
            ),
            Self::ShareIsElsewhere => {
                ("the share's GPU is not".into(), "placement SameGpu keeps the pod with the share's others".into())
            }
            Self::NotServing => {
                ("the device plugin is not offering its GPUs".into(), "kubectl describe gpunodes says why".into())
            }
            Self::Unhealthy => ("no suitable GPU is healthy".into(), "kubectl describe gpunodes says why".into()),
            Self::NoWholeGpu => (
                format!("there is no room for {whole} whole GPU(s) now"),
                "a GPU with any pod on it cannot be given whole: wait for pods to finish, or add GPUs".into(),
            ),
            Self::NoRoom => (
                format!("no GPU has room for {gib} GiB now"),
                "wait for pods to finish, ask for less memory, or add GPUs".into(),
            ),
            Self::ExternalMemory => (
                "the room that the pod needs is taken by processes that have no share".into(),
                "kubectl gpushare doctor names the GPU: stop those processes on its node, or add GPUs".into(),
            ),
            Self::NoContexts => (
                "the GPUs with free memory have no MPS contexts left".into(),
                "each CUDA process takes one: run fewer processes, or add GPUs".into(),
            ),
            Self::ShareGpuFull => (
                "the share's GPU is full".into(),
                "placement SameGpu allows no other: wait for room, run fewer pods, or change the placement".into(),
            ),
            Self::IsolatedByOthers => (
                "the GPUs with room are kept for other shares by their isolation".into(),
                "wait for those pods to finish, or add GPUs".into(),
            ),
            Self::NoGpuToItself if request.isolation == Isolation::PerNamespace => (
                "no GPU with room is free of other namespaces' pods".into(),
                "isolation PerNamespace needs that: wait for one to empty, add GPUs, or drop the isolation".into(),
            ),
            Self::NoGpuToItself => (
                "no GPU with room is free of other shares".into(),
                "isolation PerShare needs that: wait for one to empty, add GPUs, or drop the isolation".into(),
            ),
            Self::IsolationLimit => (
                format!("isolation would keep more GPUs than the namespace {namespace} may"),
                format!(
                    "drop the isolation, or have the label {MAX_ISOLATED_GPUS_LABEL} of the namespace or its \
                     ResourceQuota set to a larger whole number"
                ),
            ),
            Self::UnlocatedPod => (
                "a pod that gpushare did not place has yet to show which GPU it holds".into(),
                "if this lasts, delete the node's GPU pods that kubectl describe gpunodes does not list".into(),
            ),
            Self::Preempting => {
                ("pods of lower priority are ending to make room".into(), "the pod starts when they have".into())
            }
            Self::OthersFirst => {
                ("a waiting pod of higher priority goes first".into(), "this pod follows if room is left".into())
            }
        }
    }
}
