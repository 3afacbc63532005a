//! Joins the kubelet's record of devices with the node's pods, into allocations. Nothing here does I/O.

use std::collections::BTreeSet;

use gpushare_api::{
    compute_limit::NO_LIMIT,
    names::{
        COMPUTE_BURST_ENV, COMPUTE_LIMIT_ANNOTATION, COMPUTE_LIMIT_ENV, MEMORY_RESOURCE, QUARANTINED_ANNOTATION,
        WHOLE_RESOURCE,
    },
    pod,
    record::Record,
    share::ComputePriority,
};
use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod};
use kube::ResourceExt;

use crate::{
    access::Standing,
    allocation::device_ids,
    pod_resources::KubeletRecord,
    proto::pod_resources::{ContainerResources, PodResources},
    state::{ContainerAllocation, LimitSource},
};

pub fn has_name(pod: &Pod, entry: &PodResources) -> bool {
    pod.metadata.namespace.as_ref() == Some(&entry.namespace) && pod.metadata.name.as_ref() == Some(&entry.name)
}

fn listed_ids(container: &ContainerResources, resource: &str) -> Vec<String> {
    let devices = container.devices.iter().filter(|devices| devices.resource_name == resource);
    devices.flat_map(|devices| devices.device_ids.clone()).collect()
}

/// The kubelet lists pods without their UIDs, so a listed container counts only if it has exactly the amount that this
/// one asks for. A plain init container is only in the checkpoint, and keeps its devices for as long as its pod lives.
pub fn device_ids_of(record: &KubeletRecord, pod: &Pod, container: &Container, resource: &str) -> Option<Vec<String>> {
    let listed = record.listed.iter().filter(|entry| has_name(pod, entry)).flat_map(|entry| &entry.containers);
    let mut candidates = listed.filter(|run| run.name == container.name).map(|run| listed_ids(run, resource));
    let amount = pod::amount(container, resource) as usize;
    candidates
        .find(|ids| !ids.is_empty() && ids.len() == amount)
        .or_else(|| Some(record.checkpoint.find(pod.metadata.uid.as_ref()?, &container.name, resource)?.device_ids()))
}

/// Without the checkpoint, a plain init container's share is still known: the next container with one takes it over.
fn ids_passed_on(record: &KubeletRecord, pod: &Pod, init: &Container, resource: &str) -> Option<Vec<String>> {
    if resource != MEMORY_RESOURCE || !pod::is_plain_init(pod, init) {
        return None;
    }
    let mut later = pod::requests(pod, resource).skip_while(|(container, _)| container.name != init.name);
    let (next, _) = later.find(|(container, _)| !pod::is_plain_init(pod, container))?;
    device_ids_of(record, pod, next, resource)
}

/// Of the containers that have the same devices, it is the turn of the first that has not completed, or of the last.
fn mark_standby(own: &mut [ContainerAllocation], pod: &Pod) {
    let has_completed = |name: &str| {
        let exit = status_of(pod, name).and_then(|status| status.state.as_ref()?.terminated.as_ref());
        exit.is_some_and(|exit| exit.exit_code == 0)
    };
    for at in 0..own.len() {
        let same = || own.iter().filter(|other| own[at].has_same_share(other));
        let current = same().find(|other| !has_completed(&other.container)).or_else(|| same().next_back());
        own[at].standby = current.is_some_and(|current| current.container != own[at].container);
    }
}

fn status_of<'a>(pod: &'a Pod, container: &str) -> Option<&'a ContainerStatus> {
    let statuses = pod.status.iter().flat_map(|s| s.init_container_statuses.iter().chain(&s.container_statuses));
    statuses.flatten().find(|status| status.name == container)
}

/// The allocations of the pods that have not finished.
pub fn join<'a>(
    record: &KubeletRecord,
    pods: impl Iterator<Item = &'a Pod>,
    whole_resource: &str,
) -> Vec<ContainerAllocation> {
    let of_pod = |pod| {
        let mut own: Vec<ContainerAllocation> = Vec::new();
        for container in pod::containers(pod) {
            let limits = container.resources.iter().flat_map(|resources| resources.limits.iter().flatten());
            for (resource, _) in limits {
                let ids = device_ids_of(record, pod, container, resource);
                let Some(ids) = ids.or_else(|| ids_passed_on(record, pod, container, resource)) else { continue };
                for held in by_gpu(resource, &ids, whole_resource) {
                    // A later container that has the same whole GPU has taken it over from an init container.
                    own.retain(|earlier| earlier.gpu != held.gpu || earlier.gib.is_some() || held.gib.is_some());
                    own.push(with_pod(held, pod, container));
                }
            }
        }
        mark_standby(&mut own, pod);
        let has_run = |status: &ContainerStatus| {
            status.container_id.is_some() || status.last_state.as_ref().is_some_and(|last| last.terminated.is_some())
        };
        if own.iter().any(|held| status_of(pod, &held.container).is_some_and(has_run)) {
            own.iter_mut().for_each(|held| held.standing = Standing::Started);
        }
        own
    };
    pods.filter(|pod| !pod::has_ended(pod)).flat_map(of_pod).collect()
}

/// The allocations of the kubelet's pods that the watch has never shown, as when the API server has been down since
/// the plugin started. `seen` has the UIDs that it has shown, and `joined` the allocations of those.
pub fn of_unwatched_pods(
    record: &KubeletRecord,
    seen: &BTreeSet<String>,
    joined: &[ContainerAllocation],
    whole_resource: &str,
) -> Vec<ContainerAllocation> {
    let mut allocations = Vec::new();
    for entry in record.checkpoint.entries().iter().filter(|entry| !seen.contains(&entry.pod_uid)) {
        let ids = entry.device_ids();
        // A plain init container is not listed, but the container that takes its share over is.
        let has_them = |run: &&ContainerResources| {
            let is_same_pod = entry.resource_name == MEMORY_RESOURCE
                && record.checkpoint.find(&entry.pod_uid, &run.name, MEMORY_RESOURCE).is_some();
            (run.name == entry.container_name || is_same_pod)
                && listed_ids(run, &entry.resource_name).iter().any(|id| ids.contains(id))
        };
        let mut holders = record.listed.iter().filter_map(|pod| Some((pod, pod.containers.iter().find(has_them)?)));
        let Some((listed, run)) = holders.next() else { continue };
        // A static pod has another UID in the API server than in the kubelet.
        if joined.iter().any(|known| known.namespace == listed.namespace && known.pod == listed.name) {
            continue;
        }
        allocations.extend(by_gpu(&entry.resource_name, &ids, whole_resource).into_iter().map(|held| {
            ContainerAllocation {
                namespace: listed.namespace.clone(),
                pod: listed.name.clone(),
                pod_uid: entry.pod_uid.clone(),
                container: entry.container_name.clone(),
                standby: run.name != entry.container_name,
                settings_unknown: true,
                ..held
            }
        }));
    }
    allocations
}

/// Keeps the allocations of running pods that the kubelet left out. A restarting kubelet answers before it has found
/// its pods again, which takes as long as the API server is down. `pods` is `None` until they have been listed, and
/// then any pod may be running.
pub fn with_omitted(
    mut listed: Vec<ContainerAllocation>,
    before: &[ContainerAllocation],
    pods: Option<&[&Pod]>,
) -> Vec<ContainerAllocation> {
    let is_running = |uid: &String| {
        pods.is_none_or(|pods| pods.iter().any(|pod| pod.metadata.uid.as_ref() == Some(uid) && !pod::has_ended(pod)))
    };
    let uids = before.iter().map(|allocation| &allocation.pod_uid);
    let omitted: BTreeSet<_> =
        uids.filter(|uid| listed.iter().all(|allocation| allocation.pod_uid != **uid) && is_running(uid)).collect();
    listed.extend(before.iter().filter(|allocation| omitted.contains(&allocation.pod_uid)).cloned());
    listed.sort_by(|a, b| (&a.namespace, &a.pod, &a.container).cmp(&(&b.namespace, &b.pod, &b.container)));
    listed
}

/// The part of each allocation that follows from one container's device IDs. A whole GPU is recognised by its ID under
/// any resource: its pod may be from before the resource was renamed, or from NVIDIA's device plugin.
fn by_gpu(resource: &str, ids: &[String], whole_resource: &str) -> Vec<ContainerAllocation> {
    let is_share = resource == MEMORY_RESOURCE;
    let is_ours = is_share || resource == whole_resource || resource == WHOLE_RESOURCE;
    let gpus = device_ids::count_by_gpu(ids).into_iter().filter(|(gpu, _)| is_ours || device_ids::is_uuid(gpu));
    let held = |(gpu, units): (&str, u32)| ContainerAllocation {
        gpu: gpu.into(),
        gib: is_share.then_some(units),
        pipe_dir: device_ids::pipe_dir(ids),
        former_resource: (!is_share && resource != whole_resource).then(|| resource.into()),
        ..ContainerAllocation::default()
    };
    gpus.map(held).collect()
}

fn with_pod(held: ContainerAllocation, pod: &Pod, container: &Container) -> ContainerAllocation {
    let share = Record::of(pod).and_then(|record| record.share);
    let spec = share.as_ref().map(|share| &share.spec);
    let status = status_of(pod, &container.name);
    let is_planned = pod::planned_gpus(pod).any(|planned| planned == held.gpu);
    ContainerAllocation {
        namespace: pod.namespace().unwrap_or_default(),
        pod: pod.name_any(),
        pod_uid: pod.uid().unwrap_or_default(),
        container: container.name.clone(),
        container_id: status.and_then(|status| Some(status.container_id.as_ref()?.split_once("://")?.1.to_owned())),
        compute_limit: compute_limit(pod, container, spec.and_then(|spec| spec.requested_compute_limit())),
        burst: pod::variable(container, COMPUTE_BURST_ENV)
            .and_then(|variable| variable.value.as_ref())
            .is_some_and(|value| value.eq_ignore_ascii_case("on")),
        memory_per_process: spec.and_then(|spec| Some(spec.memory_per_process.as_ref()?.to_string())),
        low_priority: spec.is_some_and(|spec| spec.compute_priority == Some(ComputePriority::Low)),
        isolation: spec.and_then(|spec| spec.isolation).unwrap_or_default(),
        standing: if is_planned { Standing::Planned } else { Standing::Unplanned },
        created: pod.metadata.creation_timestamp.as_ref().map(|time| time.0),
        share: share.map(|share| share.name),
        template: Some(pod::template(pod)),
        quarantined: pod.annotations().contains_key(QUARANTINED_ANNOTATION),
        restarts: container
            .restart_policy
            .as_ref()
            .or(pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_ref()))
            .is_none_or(|policy| policy == "Always")
            && !pod::is_plain_init(pod, container),
        ..held
    }
}

fn compute_limit(pod: &Pod, container: &Container, requested: Option<u32>) -> LimitSource {
    let Some(variable) = pod::variable(container, COMPUTE_LIMIT_ENV) else { return LimitSource::Default };
    let is_annotation = pod::reads_compute_limit_annotation(variable);
    let text = if is_annotation { pod.annotations().get(COMPUTE_LIMIT_ANNOTATION) } else { variable.value.as_ref() };
    let percent = text.and_then(|text| text.parse().ok()).filter(|percent| *percent > 0).map(|p: u32| p.min(NO_LIMIT));
    match (requested, percent) {
        (Some(requested), Some(percent)) if is_annotation || percent == requested => {
            LimitSource::Share { requested, percent }
        }
        _ => LimitSource::Container(percent),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::kubelet_record;

    const UUID: &str = "GPU-0a1b2c3d-0000-4000-8000-123456789abc";

    fn pod(gib: u32, phase: &str) -> Pod {
        serde_json::from_value(json!({
            "metadata": {"namespace": "team", "name": "a", "uid": "u1", "annotations": {
                "gpushare.dev/admitted": r#"{"share":{"name":"s","spec":{"memory":"2Gi","memoryPerProcess":"1Gi"}}}"#}},
            "spec": {"containers": [{
                "name": "model",
                "env": [{"name": COMPUTE_LIMIT_ENV, "value": "25"}],
                "resources": {"limits": {MEMORY_RESOURCE: gib.to_string()}}}]},
            "status": {"phase": phase, "containerStatuses": [{"name": "model", "containerID": "containerd://c1",
                "image": "", "imageID": "", "ready": true, "restartCount": 0}]},
        }))
        .unwrap()
    }

    fn record() -> KubeletRecord {
        kubelet_record(&[("a", "model", MEMORY_RESOURCE, &["GPU-0::0", "GPU-0::1"])])
    }

    fn joined(pod: &Pod) -> Vec<ContainerAllocation> {
        join(&record(), [pod].into_iter(), "whole")
    }

    /// Pod `a`, with an init container `build` and a container `model` that each ask for one of `resource`.
    fn whole_pod(resource: &str) -> Pod {
        let asking = |name| json!([{"name": name, "resources": {"limits": {resource: "1"}}}]);
        let spec = json!({"initContainers": asking("build"), "containers": asking("model")});
        serde_json::from_value(json!({"metadata": {"namespace": "team", "name": "a", "uid": "a"}, "spec": spec}))
            .unwrap()
    }

    #[test]
    fn the_kubelet_alone_gives_the_allocation_of_a_pod_that_the_watch_has_never_shown() {
        let unwatched =
            |record: &_, seen: &[String]| of_unwatched_pods(record, &seen.iter().cloned().collect(), &[], "w");
        let expected = ContainerAllocation { settings_unknown: true, ..crate::fixtures::allocation("a", Some(2)) };
        assert_eq!(unwatched(&record(), &[]), [expected]);
        assert_eq!(unwatched(&record(), &["a".into()]), [], "the watch has shown it, and then its deletion");
        assert_eq!(unwatched(&KubeletRecord { listed: vec![], ..record() }, &[]), [], "the checkpoint outlived it");
    }

    #[test]
    fn an_init_container_holds_its_gpu_unless_a_later_container_has_the_same() {
        let holders = |devices: &[_]| {
            let record = KubeletRecord { listed: vec![], ..kubelet_record(devices) };
            Vec::from_iter(join(&record, [&whole_pod("whole")].into_iter(), "whole").into_iter().map(|a| a.container))
        };
        let build = ("a", "build", "whole", &["GPU-0"][..]);
        assert_eq!(holders(&[build]), ["build"]);
        assert_eq!(holders(&[build, ("a", "model", "whole", &["GPU-0"])]), ["model"]);
        assert_eq!(holders(&[build, ("a", "model", "whole", &["GPU-1"])]), ["build", "model"]);
    }

    #[test]
    fn an_init_container_and_the_next_take_turns_at_one_share() {
        let ids = &["GPU-0::3"][..];
        let mut record = kubelet_record(&[("a", "build", MEMORY_RESOURCE, ids), ("a", "model", MEMORY_RESOURCE, ids)]);
        record.listed.remove(0);
        let turns =
            |found: Vec<ContainerAllocation>| Vec::from_iter(found.into_iter().map(|a| (a.container, a.standby)));
        let after = |record: &_, state: serde_json::Value| {
            let status = json!({"initContainerStatuses": [{"name": "build", "state": state}]});
            let pod = Pod { status: serde_json::from_value(status).unwrap(), ..whole_pod(MEMORY_RESOURCE) };
            turns(join(record, [&pod].into_iter(), "whole"))
        };
        let [building, serving] = [true, false].map(|builds| [("build".to_owned(), !builds), ("model".into(), builds)]);
        assert_eq!(after(&record, json!({"running": {}})), building);
        assert_eq!(after(&record, json!({"terminated": {"exitCode": 1}})), building);
        assert_eq!(after(&record, json!({"terminated": {"exitCode": 0}})), serving);
        assert_eq!(turns(of_unwatched_pods(&record, &BTreeSet::new(), &[], "whole")), serving);
        record.checkpoint = Default::default();
        assert_eq!(after(&record, json!({"running": {}})), building);
    }

    #[test]
    fn a_whole_gpu_is_held_under_any_resource_name_and_another_device_is_not() {
        let former = |resource, id| {
            let record = kubelet_record(&[("a", "model", resource, &[id])]);
            let found = join(&record, [&whole_pod(resource)].into_iter(), "example.com/gpu");
            Vec::from_iter(found.into_iter().map(|allocation| allocation.former_resource))
        };
        assert_eq!(former("example.com/gpu", UUID), [None]);
        assert_eq!(former("nvidia.com/gpu", UUID), [Some("nvidia.com/gpu".into())]);
        assert_eq!(former(WHOLE_RESOURCE, UUID), [Some(WHOLE_RESOURCE.into())]);
        assert_eq!(former("example.com/nic", "0000:3b:00.1"), []);
    }

    #[test]
    fn an_allocation_has_the_kubelets_gpu_and_the_pods_settings() {
        let expected = ContainerAllocation {
            pod_uid: "u1".into(),
            container_id: Some("c1".into()),
            share: Some("s".into()),
            compute_limit: LimitSource::Container(Some(25)),
            memory_per_process: Some("1Gi".into()),
            template: Some("u1".into()),
            restarts: true,
            ..crate::fixtures::allocation("a", Some(2))
        };
        assert_eq!(joined(&pod(2, "Running")), [expected]);
    }

    #[test]
    fn the_compute_limit_is_read_as_the_kubelet_resolves_it() {
        let metadata = json!({"annotations": {COMPUTE_LIMIT_ANNOTATION: "27"}});
        let pod = serde_json::from_value(json!({"metadata": metadata})).unwrap();
        let field = json!({"fieldRef": {"fieldPath": pod::compute_limit_field_path()}});
        for (mut variable, expected) in [
            (json!({"valueFrom": field}), LimitSource::Share { requested: 43, percent: 27 }),
            (json!({"value": "43"}), LimitSource::Share { requested: 43, percent: 43 }),
            (json!({"value": "60"}), LimitSource::Container(Some(60))),
            (json!({"value": "27.9"}), LimitSource::Container(None)),
            (json!({"valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}}}), LimitSource::Container(None)),
        ] {
            variable["name"] = COMPUTE_LIMIT_ENV.into();
            let container = serde_json::from_value(json!({"name": "model", "env": [variable]})).unwrap();
            assert_eq!(compute_limit(&pod, &container, Some(43)), expected);
        }
    }

    #[test]
    fn a_living_pod_that_the_kubelet_omits_keeps_its_allocation() {
        let before = joined(&pod(2, "Running"));
        assert_eq!(with_omitted(vec![], &before, Some(&[&pod(2, "Running")])), before);
        assert_eq!(with_omitted(vec![], &before, None), before);
        assert_eq!(with_omitted(vec![], &before, Some(&[&pod(2, "Failed")])), []);
    }

    #[test]
    fn a_finished_pod_or_one_of_the_same_name_and_another_size_holds_nothing() {
        assert_eq!(joined(&pod(2, "Succeeded")), []);
        assert_eq!(joined(&pod(3, "Pending")), []);
    }
}
