//! The simulated cluster's nodes, and the pods that come to it.

use fastrand::Rng;
use gpushare_api::names::{MEMORY_RESOURCE, WHOLE_RESOURCE};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::kubelet::Kubelet;
use crate::objects::{join, pod, with_init, with_priority};

/// More GiB than any GPU has.
pub const TOO_LARGE: u32 = 60;

pub const NAMESPACES: [&str; 3] = ["red", "green", "blue"];

/// Pods' names are unique in the whole cluster, and a name always has the same namespace.
pub fn namespace_of(name: &str) -> &'static str {
    NAMESPACES[name.bytes().map(usize::from).sum::<usize>() % NAMESPACES.len()]
}

pub fn kubelets() -> Vec<Kubelet> {
    vec![
        Kubelet::new("four", &[("A10", 15); 4]),
        Kubelet::new("mixed", &[("A10", 23), ("A100", 47), ("A100", 15)]),
        Kubelet::new("one", &[("A100", 15)]),
    ]
}

pub fn new_pod(name: &str, rng: &mut Rng) -> Pod {
    let gib = rng.u32(1..=11);
    let share = |share: &str, fields| join(pod(name, &[(MEMORY_RESOURCE, gib)]), share, fields);
    let mut pod = match rng.u32(0..100) {
        0..4 => pod(name, &[(WHOLE_RESOURCE, 1)]),
        4 => pod(name, &[(WHOLE_RESOURCE, 2)]),
        5 => pod(name, &[(WHOLE_RESOURCE, 1), (MEMORY_RESOURCE, gib), (WHOLE_RESOURCE, 1)]),
        6 => pod(name, &[(MEMORY_RESOURCE, TOO_LARGE)]),
        7..15 => pod(name, &[(MEMORY_RESOURCE, gib), (MEMORY_RESOURCE, rng.u32(1..=4))]),
        15..25 => share("spread", json!({"placement": "Spread"})),
        25..31 => share(["same-a", "same-b"][rng.usize(0..2)], json!({"placement": "SameGpu"})),
        31..37 => share(["alone-a", "alone-b"][rng.usize(0..2)], json!({"isolation": "PerShare"})),
        37..45 => share("picky", json!({"gpuModels": ["a10"]})),
        45..53 => share(["ours-a", "ours-b"][rng.usize(0..2)], json!({"isolation": "PerNamespace"})),
        53..61 => with_init(share("built", json!({})), MEMORY_RESOURCE, gib),
        61..64 => with_init(pod(name, &[(MEMORY_RESOURCE, gib), (MEMORY_RESOURCE, 2)]), MEMORY_RESOURCE, gib),
        64 => with_init(pod(name, &[(WHOLE_RESOURCE, rng.u32(1..=2))]), WHOLE_RESOURCE, 1),
        _ => share("packed", json!({})),
    };
    pod.metadata.namespace = Some(namespace_of(name).into());
    with_priority(pod, if rng.u32(0..20) == 0 { rng.i32(1..=3) } else { 0 })
}
