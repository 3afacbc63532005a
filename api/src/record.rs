//! A pod's *record*: the copy of its share's name and spec that the webhook writes into the annotation
//! `gpushare.dev/admitted`. A pod belongs to the share that its record names, whatever its label says later.

use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};

use crate::{GpuShareSpec, names::RECORD_ANNOTATION};

/// The JSON in [`RECORD_ANNOTATION`]. Running pods carry it across upgrades, so fields may only be added.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Record {
    /// Absent for a pod that asked for GPU memory directly.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<AdmittedShare>,
}

/// A share as it stood when the pod was admitted.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct AdmittedShare {
    pub name: String,
    pub spec: GpuShareSpec,
}

impl Record {
    /// The pod's record, if it has one that can be read.
    pub fn of(pod: &Pod) -> Option<Self> {
        serde_json::from_str(pod.metadata.annotations.as_ref()?.get(RECORD_ANNOTATION)?).ok()
    }
}
