//! The warnings for a pod or a workload at `kubectl apply`: its mistakes, and what admission will say of its pods.
//! Those answers otherwise go to a controller, where no one reads them.

use gpushare_api::{
    mistake::{self, Surroundings},
    workload::Workload,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::{NamespaceObjects, Refusal, Settings, admit};

/// The API server cuts every warning short once they have 4,096 characters together.
const MAX_WARNINGS: usize = 10;

pub fn for_workload(
    workload: &Workload,
    objects: &NamespaceObjects,
    settings: &Settings,
    is_unoffered: &dyn Fn(&str) -> bool,
) -> Vec<String> {
    let surroundings = Surroundings {
        share: objects.share.as_ref().map(|share| &share.spec),
        share_names: Some(&objects.share_names),
        whole_gpu_resource: &settings.whole_gpu_resource,
        is_unoffered,
    };
    let mistakes = mistake::in_workload(workload, &surroundings);
    // A bare pod has been through admission already.
    let of_admission = if workload.is_pod() { Vec::new() } else { try_template(workload, objects, settings) };
    mistakes.iter().map(ToString::to_string).chain(of_admission).take(MAX_WARNINGS).collect()
}

fn try_template(workload: &Workload, objects: &NamespaceObjects, settings: &Settings) -> Vec<String> {
    let mut pod = workload.pod.clone();
    let controller = OwnerReference { kind: workload.kind.clone(), controller: Some(true), ..Default::default() };
    pod.metadata.owner_references = Some(vec![controller]);
    match admit(&pod, objects, settings) {
        Ok(admitted) => admitted.warnings,
        // It is one of the mistakes.
        Err(Refusal::ShareNotFound { .. }) => Vec::new(),
        Err(refusal) => vec![format!("its pods will be refused: {refusal}")],
    }
}
