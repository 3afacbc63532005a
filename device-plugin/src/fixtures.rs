//! Plain data for the unit tests.

use gpushare_api::{compute_limit::Chip, node::Health};
use gpushare_node::{gpu::GpuInfo, monitor::GpuStatus};
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use crate::{
    checkpoint::Checkpoint,
    injection::{Method, Plan},
    pod_resources::KubeletRecord,
    proto::pod_resources::{ContainerDevices, ContainerResources, PodResources},
    state::{ContainerAllocation, State},
};

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), ..Config::default() }
}

/// A 16 GiB card with an H100's chip, whose UUID is `GPU-<index>`.
pub fn gpu_info(index: u32) -> GpuInfo {
    let (uuid, model) = (format!("GPU-{index}"), "Test GPU".into());
    let chip = Chip { compute_capability: Some((9, 0)), sm_count: Some(132) };
    GpuInfo { index, minor: 7 - index, uuid, model, chip, memory_mib: 16384, ..GpuInfo::default() }
}

/// The container `model` of the pod `pod`, whose UID is its name, on GPU 0.
pub fn allocation(pod: &str, gib: Option<u32>) -> ContainerAllocation {
    let (gpu, namespace, container) = ("GPU-0".into(), "team".into(), "model".into());
    ContainerAllocation {
        gpu,
        namespace,
        pod: pod.into(),
        pod_uid: pod.into(),
        container,
        gib,
        ..ContainerAllocation::default()
    }
}

/// A driver in `/opt/driver`, which is mounted.
pub fn injection_plan() -> Plan {
    Plan {
        method: Method::Mounts([("/usr/local/nvidia".into(), "/opt/driver".into())].into()),
        device_dir: "/dev".into(),
        device_nodes: ["nvidia1", "nvidia6", "nvidia7", "nvidiactl", "nvidia-uvm"].map(String::from).into(),
    }
}

/// A registered plugin with `count` healthy GPUs.
pub fn serving(count: u32, allocations: Vec<ContainerAllocation>) -> State {
    let gpu = |index| GpuStatus {
        info: gpu_info(index),
        health: Health::Healthy,
        has_passed_check: true,
        ..GpuStatus::default()
    };
    State {
        driver: Some(Ok("580".into())),
        open_streams: [1; 3],
        gpus: (0..count).map(|index| (index, gpu(index))).collect(),
        allocations: Some(allocations),
        ..State::default()
    }
}

/// A pod of the namespace `team` as the kubelet lists it before it has any device.
pub fn listed_pod(name: &str) -> PodResources {
    PodResources { name: name.into(), namespace: "team".into(), containers: Vec::new() }
}

/// Takes a pod, whose UID is its name, a container, a resource and its device IDs.
pub fn kubelet_record(devices: &[(&str, &str, &str, &[&str])]) -> KubeletRecord {
    let (mut listed, mut entries) = (Vec::new(), Vec::new());
    for &(pod, container, resource, ids) in devices {
        let device = |id: &&str| ContainerDevices { resource_name: resource.into(), device_ids: vec![(*id).into()] };
        let containers = vec![ContainerResources { name: container.into(), devices: ids.iter().map(device).collect() }];
        listed.push(PodResources { containers, ..listed_pod(pod) });
        entries.push(
            json!({"PodUID": pod, "ContainerName": container, "ResourceName": resource, "DeviceIDs": {"-1": ids}}),
        );
    }
    let file = json!({"Data": {"PodDeviceEntries": entries}}).to_string();
    KubeletRecord { listed, checkpoint: Checkpoint::parse(file.as_bytes()).unwrap() }
}
