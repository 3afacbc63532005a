//! The pods that are still on a GPU that is being drained, and who will remove each. Nothing here does I/O.

use std::collections::BTreeMap;

use gpushare_api::{key::Key, node::Gpu, pod};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    /// The operator evicts it.
    Controlled,
    /// It has a controller, and may not start on the GPU. The operator leaves it, as its replacement would come back.
    Blocked,
    NoController,
    DaemonSet,
    Static,
    Terminating,
    /// It has finished or is deleted, and the GpuNode still lists it.
    Unreleased,
}

#[derive(Debug, PartialEq)]
pub struct Remaining {
    pub uid: String,
    pub state: State,
}

/// `pods` are those of the GPU's node. One that was bound just before the drain may not be among the tenants yet.
pub fn on(gpu: &Gpu, pods: &[Pod]) -> BTreeMap<Key, Remaining> {
    let tenants = gpu.tenants.iter().map(|tenant| {
        (Key::new(&tenant.namespace, &tenant.pod), Remaining { uid: tenant.pod_uid.clone(), state: State::Unreleased })
    });
    let mut remaining: BTreeMap<_, _> = tenants.collect();
    for pod in pods.iter().filter(|pod| !pod::has_ended(pod)) {
        let (key, uid) = (Key::of(&pod.metadata), pod.uid().unwrap_or_default());
        // The kubelet knows a static pod by another UID than the API server does.
        let is_blocked = gpu.tenants.iter().any(|tenant| tenant.pod_uid == uid && tenant.blocked.is_some());
        let state = state(pod, is_blocked);
        let is_tenant = remaining.get(&key).is_some_and(|tenant| tenant.uid == uid || state == State::Static);
        if is_tenant || (pod::is_unallocated(pod) && pod::planned_gpus(pod).any(|uuid| uuid == gpu.uuid)) {
            remaining.insert(key, Remaining { uid, state });
        }
    }
    remaining
}

fn state(pod: &Pod, is_blocked: bool) -> State {
    let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
    match controller.map(|owner| owner.kind.as_str()) {
        _ if pod.metadata.deletion_timestamp.is_some() => State::Terminating,
        None => State::NoController,
        Some("DaemonSet") => State::DaemonSet,
        Some("Node") => State::Static,
        Some(_) if is_blocked => State::Blocked,
        Some(_) => State::Controlled,
    }
}

#[cfg(test)]
mod tests {
    use gpushare_api::{names::PLANNED_GPU_ANNOTATION, node::Tenant};
    use serde_json::{from_value, json};

    use super::*;

    fn pod(name: &str, controller: Option<&str>, planned: &str) -> Pod {
        let owner = |kind| json!([{"apiVersion": "v1", "kind": kind, "name": "o", "uid": "o", "controller": true}]);
        let metadata = json!({
            "namespace": "a", "name": name, "uid": name,
            "ownerReferences": controller.map(owner), "annotations": {PLANNED_GPU_ANNOTATION: planned},
        });
        from_value(json!({"metadata": metadata})).unwrap()
    }

    fn states(tenants: &[(&str, &str)], pods: &[Pod]) -> Vec<State> {
        let tenant = |(name, uid): &(&str, &str)| Tenant {
            namespace: "a".into(),
            pod: (*name).into(),
            pod_uid: (*uid).into(),
            ..Tenant::default()
        };
        let gpu = Gpu { uuid: "GPU-0".into(), tenants: tenants.iter().map(tenant).collect(), ..Gpu::default() };
        on(&gpu, pods).into_values().map(|remaining| remaining.state).collect()
    }

    #[test]
    fn a_pods_controller_decides_who_removes_it() {
        let pods = [("b", None), ("c", Some("Job")), ("d", Some("DaemonSet")), ("e", Some("Node"))];
        let tenants = [("b", "b"), ("b", "b"), ("c", "c"), ("d", "d"), ("e", "hash"), ("f", "f")];
        assert_eq!(
            states(&tenants, &pods.map(|(name, controller)| pod(name, controller, ""))),
            [State::NoController, State::Controlled, State::DaemonSet, State::Static, State::Unreleased]
        );
    }

    #[test]
    fn a_pod_on_its_way_to_the_gpu_counts_and_a_namesake_on_another_does_not() {
        assert_eq!(states(&[], &[pod("b", None, "GPU-0"), pod("c", None, "GPU-1")]), [State::NoController]);
        assert_eq!(states(&[("b", "former")], &[pod("b", None, "GPU-1")]), [State::Unreleased]);
    }
}
