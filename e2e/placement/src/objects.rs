//! Pods and nodes as the webhook, the kubelet and the plugin write them.

use gpushare_api::{
    GpuNode, GpuShareSpec,
    condition::{READY, Verdict},
    names::{ENABLED_LABEL, MEMORY_RESOURCE, PLANNED_GPU_ANNOTATION, RECORD_ANNOTATION, WHOLE_RESOURCE},
    node::{Gpu, GpuNodeSpec, GpuNodeStatus, Health, MAX_CONTEXTS},
    record::{AdmittedShare, Record},
};
use k8s_openapi::{
    api::core::v1::{Node, Pod},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::ResourceExt;
use serde_json::{Value, json};

pub const NAMESPACE: &str = "team";
pub const SOME_TIME: Time = Time(Timestamp::UNIX_EPOCH);

/// A pod with one container for each pair of resource and amount. Its UID is its name.
pub fn pod(name: &str, containers: &[(&str, u32)]) -> Pod {
    let container = |(index, &(resource, amount)): (usize, &(&str, u32))| json!({"name": format!("c{index}"), "resources": {"limits": {resource: amount.to_string()}}});
    let containers: Vec<_> = containers.iter().enumerate().map(container).collect();
    let metadata = json!({"namespace": NAMESPACE, "name": name, "uid": name, "resourceVersion": "1"});
    serde_json::from_value(json!({"metadata": metadata, "spec": {"containers": containers}})).unwrap()
}

/// Admits the pod to a share with these fields of a GpuShare's spec, beside `memory`.
pub fn join(mut pod: Pod, share: &str, mut fields: Value) -> Pod {
    let gib = gpushare_api::pod::requests(&pod, MEMORY_RESOURCE).next().map_or(1, |(_, gib)| gib);
    fields["memory"] = format!("{gib}Gi").into();
    let spec: GpuShareSpec = serde_json::from_value(fields).unwrap();
    let record = Record { share: Some(AdmittedShare { name: share.into(), spec }) };
    pod.annotations_mut().insert(RECORD_ANNOTATION.into(), serde_json::to_string(&record).unwrap());
    pod
}

/// Puts a plain init container before the others.
pub fn with_init(mut pod: Pod, resource: &str, amount: u32) -> Pod {
    let init = json!([{"name": "init", "resources": {"limits": {resource: amount.to_string()}}}]);
    pod.spec.get_or_insert_default().init_containers = serde_json::from_value(init).unwrap();
    pod
}

pub fn with_priority(mut pod: Pod, priority: i32) -> Pod {
    pod.spec.get_or_insert_default().priority = Some(priority);
    pod
}

/// An empty plan is none.
pub fn bind(pod: &mut Pod, node: &str, plan: &str) {
    pod.spec.get_or_insert_default().node_name = Some(node.into());
    if !plan.is_empty() {
        pod.annotations_mut().insert(PLANNED_GPU_ANNOTATION.into(), plan.into());
    }
}

pub fn start(pod: &mut Pod) {
    pod.status.get_or_insert_default().start_time = Some(SOME_TIME);
}

/// A node with healthy GPUs of these models and shareable GiB. Their UUIDs are `<node>-<index>`.
pub fn node(name: &str, gpus: &[(&str, u32)]) -> (Node, GpuNode) {
    let gib: u32 = gpus.iter().map(|(_, gib)| gib).sum();
    let allocatable = json!({MEMORY_RESOURCE: gib.to_string(), WHOLE_RESOURCE: gpus.len().to_string()});
    let metadata = json!({"name": name, "labels": {ENABLED_LABEL: "true"}});
    let node = serde_json::from_value(json!({"metadata": metadata, "status": {"allocatable": allocatable}})).unwrap();
    let gpus = gpus.iter().enumerate().map(|(index, (model, gib))| Gpu {
        index: index as u32,
        uuid: format!("{name}-{index}"),
        model: (*model).into(),
        shareable_gib: *gib,
        health: Health::Healthy,
        max_contexts: MAX_CONTEXTS,
        ..Gpu::default()
    });
    let conditions = vec![Verdict::yes("Serving", "").into_condition(READY, &[], SOME_TIME.0)];
    let status = GpuNodeStatus { conditions, gpus: gpus.collect(), ..GpuNodeStatus::default() };
    (node, GpuNode { status: Some(status), ..GpuNode::new(name, GpuNodeSpec::default()) })
}

pub fn gpus(node: &mut GpuNode) -> &mut Vec<Gpu> {
    &mut node.status.get_or_insert_default().gpus
}
