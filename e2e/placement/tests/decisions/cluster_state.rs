//! How the cluster state follows the API server, and when a pending pod is requeued.

use gpushare_api::node::Tenant;
use placement_trials::objects::{SOME_TIME, bind, gpus, start, with_priority};

use super::fixture::{Cluster, key, share, whole};

fn tenant(uid: &str, gib: u32) -> Vec<Tenant> {
    vec![Tenant { pod_uid: uid.into(), limit_gib: Some(gib), ..Tenant::default() }]
}

#[test]
fn the_kubelets_record_overrides_the_plan() {
    let mut cluster = Cluster::new(&[&[15, 15]]);
    cluster.run(share("a1", 10), "n-0");
    cluster.report(|node| gpus(node)[1].tenants = tenant("a1", 10));
    assert_eq!(cluster.place(share("a2", 15)), "n-0");
}

#[test]
fn a_pod_without_a_plan_holds_the_node_back_until_its_gpu_is_known() {
    let mut stray = share("stray", 10);
    bind(&mut stray, "n", "");
    let mut cluster = Cluster::new(&[&[15, 15]]);
    cluster.see(&stray);
    cluster.refuses(&share("a1", 8), "did not place");
    cluster.report(|node| gpus(node)[0].tenants = tenant("stray", 10));
    assert_eq!(cluster.steps(), ["wake a1"]);
    assert_eq!(cluster.place(share("a1", 8)), "n-1");

    let mut one_gpu = Cluster::new(&[&[15]]);
    one_gpu.see(&stray);
    one_gpu.refuses(&share("a1", 6), "room for 6 GiB");
    assert_eq!(one_gpu.place(share("a2", 5)), "n-0");
}

#[test]
fn a_gpu_changes_mode_only_once_the_plugin_says_that_it_is_empty() {
    let mut cluster = Cluster::new(&[&[15]]);
    cluster.report(|node| gpus(node)[0].tenants = tenant("deleted", 15));
    assert_eq!(cluster.filter(&share("a", 15)).node_names, ["n"]);
    cluster.refuses(&whole("w", 1), "whole GPU");
    cluster.report(|node| gpus(node)[0].tenants.clear());
    assert_eq!(cluster.steps(), ["wake w"]);
}

#[test]
fn a_bind_waits_only_for_unallocated_pods_of_its_size_on_another_gpu() {
    for (first, second, clear) in [
        (share("a", 4), share("b", 4), true),
        (share("a", 8), share("b", 9), true),
        (share("a", 8), whole("b", 1), true),
        (share("a", 8), share("b", 8), false),
        (whole("a", 1), whole("b", 1), false),
    ] {
        let (mut cluster, mut first) = (Cluster::new(&[&[15, 15]]), first);
        cluster.see(&first);
        cluster.see(&second);
        cluster.state.reserve(&key("a"), "n").unwrap().unwrap();
        cluster.state.mark_sent(&key("a"));
        cluster.state.reserve(&key("b"), "n").unwrap().unwrap();
        assert_eq!(cluster.state.may_bind(&key("b")), clear);
        bind(&mut first, "n", "n-0");
        cluster.see(&first);
        assert_eq!(cluster.state.may_bind(&key("b")), clear);
        start(&mut first);
        cluster.see(&first);
        assert!(cluster.state.may_bind(&key("b")));
    }
}

#[test]
fn a_binding_on_its_way_holds_its_room_until_the_pod_changes() {
    let (mut cluster, mut pod) = (Cluster::new(&[&[15]]), share("a", 10));
    cluster.see(&pod);
    cluster.state.reserve(&key("a"), "n").unwrap().unwrap();
    cluster.state.mark_sent(&key("a"));
    cluster.see(&pod);
    cluster.refuses(&share("b", 10), "room");
    pod.metadata.resource_version = Some("2".into());
    cluster.see(&pod);
    assert_eq!(cluster.steps(), ["wake b"]);
}

#[test]
fn a_waiting_pod_is_left_alone_until_it_fits_or_its_reason_changes() {
    let mut cluster = Cluster::new(&[&[15]]);
    ["a1", "a2", "a3"].into_iter().for_each(|name| drop(cluster.run(share(name, 5), "n-0")));
    cluster.refuses(&share("b", 8), "room");
    cluster.remove("a1");
    assert_eq!(cluster.steps(), [""; 0]);
    cluster.report(|node| node.status.as_mut().unwrap().conditions.clear());
    assert_eq!(cluster.steps(), ["wake b"]);
}

#[test]
fn pods_that_an_earlier_process_refused_are_requeued_when_they_fit() {
    let mut cluster = Cluster::new(&[&[15]]);
    cluster.run(share("a", 10), "n-0");
    cluster.see(&share("b", 10));
    cluster.queue.adopt_pending_pods(&cluster.state, cluster.now);
    assert_eq!(cluster.steps(), [""; 0]);
    cluster.remove("a");
    assert_eq!(cluster.steps(), ["wake b"]);
}

#[test]
fn freed_room_goes_to_the_higher_priority_whoever_asks_first() {
    let mut cluster = Cluster::new(&[&[15]]);
    cluster.run(with_priority(share("a", 10), 9), "n-0");
    cluster.refuses(&with_priority(share("high", 10), 5), "room");
    cluster.remove("a");
    cluster.refuses(&share("low", 10), "higher priority goes first");
    assert_eq!(cluster.steps(), ["wake high"]);
    cluster.remove("high");
    cluster.now += std::time::Duration::from_secs(10);
    assert_eq!(cluster.steps(), ["wake low"]);
}

#[test]
fn room_that_appears_after_the_last_pass_goes_to_the_higher_priority_too() {
    let mut cluster = Cluster::new(&[&[15]]);
    cluster.run(with_priority(share("a", 10), 9), "n-0");
    cluster.refuses(&with_priority(share("high", 10), 5), "room");
    assert_eq!(cluster.steps(), [""; 0]);
    cluster.remove("a");
    cluster.refuses(&share("low", 10), "higher priority goes first");
}

#[test]
fn a_waiting_pod_that_is_being_deleted_holds_no_one_up() {
    let (mut cluster, mut high) = (Cluster::new(&[&[15]]), with_priority(share("high", 10), 5));
    cluster.run(with_priority(share("a", 10), 9), "n-0");
    cluster.refuses(&high, "room");
    cluster.refuses(&share("low", 10), "room");
    high.metadata.deletion_timestamp = Some(SOME_TIME);
    cluster.see(&high);
    cluster.remove("a");
    assert_eq!(cluster.steps(), ["wake low"]);
    assert_eq!(cluster.place(share("low", 10)), "n-0");
}

#[test]
fn a_pod_on_its_way_does_not_take_the_gpu_of_a_deleted_pod_of_its_name() {
    let (mut cluster, mut pod) = (Cluster::new(&[&[15, 15]]), share("web", 10));
    bind(&mut pod, "n", "n-1");
    cluster.see(&pod);
    cluster.report(|node| gpus(node)[0].tenants = tenant("web", 10));
    assert_eq!(cluster.place(share("a", 15)), "n-0");
}
