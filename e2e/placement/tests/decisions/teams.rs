//! Cordons, reservations, `PerNamespace`, init containers, and whole GPUs by model.

use gpushare_api::{
    gpu_settings::GpuSettings,
    names::{GPU_MODELS_ANNOTATION, MAX_ISOLATED_GPUS_LABEL, MEMORY_RESOURCE},
    node::Tenant,
};
use gpushare_operator::watch::Key;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use placement_trials::objects::{NAMESPACE, gpus, with_init, with_priority};
use serde_json::json;

use super::fixture::{Cluster, member, share, whole};

fn elsewhere(mut pod: Pod) -> Pod {
    pod.metadata.namespace = Some("other".into());
    pod
}

fn per_namespace(name: &str, gib: u32) -> Pod {
    member(name, gib, json!({"isolation": "PerNamespace"}))
}

fn reserved(index: u32) -> GpuSettings {
    GpuSettings { index, reserved_for: Some(NAMESPACE.into()), ..GpuSettings::default() }
}

fn with_models(models: &[&str]) -> Cluster {
    let mut cluster = Cluster::new(&[&vec![15; models.len()]]);
    cluster.report(|node| gpus(node).iter_mut().zip(models).for_each(|(gpu, model)| gpu.model = (*model).into()));
    cluster
}

#[test]
fn a_cordoned_gpu_takes_no_pod_of_any_priority_until_it_is_uncordoned() {
    let mut cluster = Cluster::new(&[&[15, 15]]);
    cluster.report(|node| node.spec.gpus = vec![GpuSettings { cordoned: true, ..GpuSettings::default() }]);
    assert_eq!(cluster.place(with_priority(share("a", 10), 9)), "n-1");
    cluster.refuses(&whole("w", 1), "a GPU with room is cordoned");
    cluster.remove("w");
    cluster.run(share("low", 10), "n-0");
    cluster.refuses(&with_priority(share("b", 10), 9), "no GPU has room");
    assert_eq!(cluster.steps(), [""; 0]);
    cluster.report(|node| node.spec.gpus.clear());
    assert_eq!(cluster.steps(), ["end [low] on n for b"]);
}

#[test]
fn a_pod_is_not_told_to_wait_for_room_on_a_gpu_that_would_not_take_it() {
    let mut cluster = Cluster::new(&[&[15]]);
    cluster.run(share("a", 10), "n-0");
    cluster.report(|node| node.spec.gpus = vec![reserved(0)]);
    cluster.refuses(&elsewhere(share("b", 10)), "cordoned or reserved for other namespaces");
    cluster.refuses(&elsewhere(whole("w", 1)), "cordoned or reserved for other namespaces");
}

#[test]
fn a_namespace_fills_its_reserved_gpu_first_and_no_other_gets_it() {
    let mut cluster = Cluster::new(&[&[15, 15]]);
    cluster.report(|node| node.spec.gpus = vec![reserved(1)]);
    assert_eq!(cluster.place(elsewhere(share("a", 10))), "n-0");
    cluster.refuses(&elsewhere(share("b", 10)), "reserved for another namespace");
    cluster.refuses(&elsewhere(whole("w", 1)), "reserved for another namespace");
    assert_eq!(cluster.place(share("c", 2)), "n-1");
}

#[test]
fn per_namespace_keeps_a_teams_shares_together_and_others_off() {
    let mut cluster = Cluster::new(&[&[15, 15]]);
    assert_eq!(cluster.place(elsewhere(share("a", 10))), "n-0");
    assert_eq!([per_namespace("b", 1), per_namespace("c", 1), share("d", 1)].map(|pod| cluster.place(pod)), ["n-1"; 3]);
    cluster.refuses(&elsewhere(share("e", 10)), "by their isolation");
    cluster.refuses(&elsewhere(per_namespace("f", 10)), "free of other namespaces");
}

#[test]
fn a_quotas_label_limits_isolation_except_on_a_reserved_gpu() {
    let mut cluster = Cluster::new(&[&[15, 15]]);
    let labelled = |limit| json!({"metadata": {"labels": {MAX_ISOLATED_GPUS_LABEL: limit}}});
    cluster.state.set_namespace(NAMESPACE, Some(&serde_json::from_value(labelled("5")).unwrap()));
    cluster.state.set_quota(&Key::new(NAMESPACE, "gpus"), Some(&serde_json::from_value(labelled("0")).unwrap()));
    cluster.refuses(&per_namespace("a", 10), "isolation would keep more GPUs");
    cluster.report(|node| node.spec.gpus = vec![reserved(1)]);
    assert_eq!(cluster.place(per_namespace("a", 10)), "n-1");
    cluster.refuses(&per_namespace("b", 10), "isolation would keep more GPUs");
    cluster.state.set_quota(&Key::new(NAMESPACE, "gpus"), None);
    assert_eq!(cluster.place(per_namespace("b", 10)), "n-0");
}

#[test]
fn a_blocked_pod_takes_memory_and_does_not_break_isolation() {
    let mut cluster = Cluster::new(&[&[15]]);
    cluster.run(per_namespace("a", 5), "n-0");
    cluster.run(elsewhere(share("intruder", 5)), "n-0");
    let blocked =
        Tenant { pod_uid: "intruder".into(), limit_gib: Some(5), blocked: Some("no".into()), ..Tenant::default() };
    cluster.report(|node| gpus(node)[0].tenants = vec![blocked]);
    cluster.refuses(&per_namespace("b", 6), "no GPU has room");
    assert_eq!(cluster.place(per_namespace("b", 5)), "n-0");
}

#[test]
fn an_init_container_books_no_more() {
    let mut cluster = Cluster::new(&[&[15]]);
    assert_eq!(cluster.place(with_init(share("a", 10), MEMORY_RESOURCE, 10)), "n-0");
    assert_eq!(cluster.place(share("b", 5)), "n-0");
}

#[test]
fn whole_gpus_are_of_one_model_which_the_pod_can_name() {
    let mut cluster = with_models(&["L4", "H100", "L4"]);
    cluster.refuses(&whole("three", 3), "too few GPUs are of one model");
    let naming = |name, models: &str| {
        let mut pod = whole(name, 1);
        pod.annotations_mut().insert(GPU_MODELS_ANNOTATION.into(), models.into());
        pod
    };
    cluster.refuses(&naming("a10", "A10"), GPU_MODELS_ANNOTATION);
    assert_eq!(cluster.place(naming("h100", " a10, h100 ,")), "n-1");
    cluster.remove("h100");
    assert_eq!(cluster.place(whole("two", 2)), "n-0,n-2");
}

#[test]
fn gpus_that_nvlink_joins_are_preferred() {
    let mut cluster = with_models(&["H100"; 3]);
    cluster.report(|node| (gpus(node)[1].nvlink_peers, gpus(node)[2].nvlink_peers) = (vec![2], vec![1]));
    assert_eq!(cluster.place(whole("two", 2)), "n-1,n-2");
}

#[test]
fn preemption_for_two_whole_gpus_frees_two_of_one_model() {
    let mut cluster = with_models(&["L4", "H100", "L4"]);
    cluster.run(share("a", 1), "n-0");
    cluster.run(share("b", 1), "n-2");
    cluster.refuses(&with_priority(whole("two", 2), 1), "no room for 2 whole");
    assert_eq!(cluster.steps(), ["end [a b] on n for two"]);
}
