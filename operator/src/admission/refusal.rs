//! Why admission refuses a pod. Text from the pod is quoted and escaped, since the message is printed in a terminal.

use gpushare_api::names::{MEMORY_RESOURCE, SHARE_LABEL, SIDECAR_CONTAINER, SIDECAR_RESOURCE};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "the pod's namespace has no GpuShare {share:?} ({existing}): create it there first, or correct the pod's \
         label {SHARE_LABEL}"
    )]
    ShareNotFound { share: String, existing: String },

    #[error("the GpuShare {share:?} cannot be read ({cause}): check it with `kubectl get gpushare`, then try again")]
    ShareUnreadable { share: String, cause: String },

    #[error(
        "the GpuShare {share:?} gives the GPU to the container {container:?}, but the pod has only {present:?}: \
         correct the share's spec.containers, or rename the container"
    )]
    ContainerNotFound { share: String, container: String, present: Vec<String> },

    #[error(
        "the init container {init:?} passes its GPU memory on to {next:?}, but they ask for different amounts of \
         {MEMORY_RESOURCE}: give both the larger amount, which costs no more"
    )]
    InitAmountDiffers { init: String, next: String },

    #[error(
        "the container {container:?} would have both a GPU share and a whole GPU: remove {resource} from its \
         resources, or remove the share (the label {SHARE_LABEL} or the resource {MEMORY_RESOURCE})"
    )]
    ShareAndWholeGpu { container: String, resource: String },

    #[error(
        "the container {container:?} asks for {asked:?} of {MEMORY_RESOURCE}, but the GpuShare {share:?} gives it \
         {given}: remove that resource from the container, or remove the pod's label {SHARE_LABEL}"
    )]
    AmountDiffers { container: String, asked: String, share: String, given: u32 },

    #[error(
        "the container {container:?} asks for {asked:?} of {MEMORY_RESOURCE}, which counts whole GiB of one GPU: \
         write a plain number such as 8"
    )]
    AmountNotGib { container: String, asked: String },

    #[error("the container name {SIDECAR_CONTAINER:?} is needed for gpushare's sidecar: rename your container")]
    SidecarNameTaken,

    #[error(
        "the container {container:?} asks for {SIDECAR_RESOURCE}, which is only for the sidecar that gpushare adds \
         to share pods: remove that resource, and join a share with the label {SHARE_LABEL}"
    )]
    SidecarResourceTaken { container: String },

    #[error(
        "the container {container:?} mounts a volume at {path:?}, which would hide what gpushare mounts there: \
         use another path"
    )]
    MountHidden { container: String, path: String },

    #[error(
        "the annotation {annotation} is gpushare's to write, and this pod's does not match its share as that is now: \
         remove the annotation, and create the pod from its own manifest rather than from a copy of an admitted pod"
    )]
    ForeignAnnotation { annotation: &'static str },
}

impl Refusal {
    pub(super) fn share_not_found(share: &str, existing: &[String]) -> Self {
        let existing = gpushare_api::mistake::existing_shares(share, existing.iter().map(String::as_str));
        Self::ShareNotFound { share: share.into(), existing }
    }

    /// The cause in one word, for metrics.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::ShareNotFound { .. } => "ShareNotFound",
            Self::ShareUnreadable { .. } => "ShareUnreadable",
            Self::ContainerNotFound { .. } => "ContainerNotFound",
            Self::InitAmountDiffers { .. } => "InitAmountDiffers",
            Self::ShareAndWholeGpu { .. } => "ShareAndWholeGpu",
            Self::AmountDiffers { .. } => "AmountDiffers",
            Self::AmountNotGib { .. } => "AmountNotGib",
            Self::SidecarNameTaken => "SidecarNameTaken",
            Self::SidecarResourceTaken { .. } => "SidecarResourceTaken",
            Self::MountHidden { .. } => "MountHidden",
            Self::ForeignAnnotation { .. } => "ForeignAnnotation",
        }
    }
}
