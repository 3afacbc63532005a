//! Which GPU a pod gets, and what it is told when there is none.

use gpushare_api::{
    names::{MAX_ISOLATED_GPUS_LABEL, MEMORY_RESOURCE, WHOLE_RESOURCE},
    node::{Health, Mode, Tenant},
};
use gpushare_operator::placement::cluster::PlacementSettings;
use placement_trials::objects::{NAMESPACE, gpus, node, pod};
use serde_json::json;

use super::fixture::{Cluster, key, member, share, whole};

#[test]
fn pack_fills_the_fullest_gpu_and_opens_an_empty_one_last() {
    let mut cluster = Cluster::new(&[&[15, 79], &[47]]);
    cluster.run(share("a1", 9), "n-1");
    cluster.run(share("a2", 37), "o-0");
    let plans = [("b", 6), ("c", 6), ("d", 64), ("e", 6)].map(|(name, gib)| cluster.place(share(name, gib)));
    assert_eq!(plans, ["o-0", "n-1", "n-1", "n-0"]);
}

#[test]
fn spread_takes_another_node_then_another_gpu_then_any() {
    let mut cluster = Cluster::new(&[&[15, 15], &[15]]);
    let plans = ["a1", "a2", "a3", "a4"].map(|name| cluster.place(member(name, 2, json!({"placement": "Spread"}))));
    assert_eq!(plans, ["n-0", "o-0", "n-1", "o-0"]);
}

#[test]
fn same_gpu_starts_on_the_emptiest_and_never_leaves_it() {
    let mut cluster = Cluster::new(&[&[15], &[15, 23]]);
    let same = |name| member(name, 10, json!({"placement": "SameGpu"}));
    assert_eq!(["a1", "a2"].map(|name| cluster.place(same(name))), ["o-1"; 2]);
    cluster.refuses(&same("a3"), "the share's GPU is full");
    cluster.remove("a1");
    assert_eq!(cluster.place(same("a3")), "o-1");
    ["a2", "a3"].iter().for_each(|name| cluster.remove(name));
    cluster.run(share("b", 20), "o-1");
    assert_eq!(cluster.place(same("a4")), "n-0");
}

#[test]
fn shares_of_one_name_in_two_namespaces_are_different_shares() {
    let mut cluster = Cluster::new(&[&[15]]);
    let mut theirs = member("a1", 2, json!({"isolation": "PerShare"}));
    theirs.metadata.namespace = Some("other".into());
    cluster.run(theirs, "n-0");
    cluster.refuses(&share("a2", 2), "kept for other shares");
}

#[test]
fn isolation_works_both_ways() {
    let mut cluster = Cluster::new(&[&[15, 15]]);
    let alone = |name| member(name, 4, json!({"isolation": "PerShare"}));
    assert_eq!([share("b1", 10), alone("a1"), alone("a2")].map(|pod| cluster.place(pod)), ["n-0", "n-1", "n-1"]);
    cluster.refuses(&share("b2", 6), "kept for other shares");
    cluster.refuses(&pod("direct", &[(MEMORY_RESOURCE, 6)]), "kept for other shares");
    cluster.refuses(&alone("c1"), "free of other shares");
}

#[test]
fn the_namespaces_label_overrides_the_limit_on_isolation() {
    let mut cluster =
        Cluster::with(PlacementSettings { max_isolated_gpus: Some(1), ..PlacementSettings::default() }, &[&[15, 15]]);
    let alone = |name| member(name, 4, json!({"isolation": "PerShare"}));
    assert_eq!([alone("a1"), alone("a2")].map(|pod| cluster.place(pod)), ["n-0"; 2]);
    cluster.refuses(&alone("b1"), MAX_ISOLATED_GPUS_LABEL);
    for (limit, fits) in [("two", false), ("", false), ("1", false), ("2", true)] {
        let namespace =
            serde_json::from_value(json!({"metadata": {"labels": {MAX_ISOLATED_GPUS_LABEL: limit}}})).unwrap();
        cluster.state.set_namespace(NAMESPACE, Some(&namespace));
        assert_eq!(cluster.filter(&alone("b1")).node_names.len(), usize::from(fits), "{limit}");
    }
}

#[test]
fn models_match_by_whole_words_in_any_case() {
    let mut cluster = Cluster::new(&[&[15]]);
    for (model, fits) in
        [("a100", true), ("A100 sxm4", true), (" A100-SXM4-80gb", true), ("A10", false), ("A100 80GB", false)]
    {
        let filtered = cluster.filter(&member("a", 1, json!({"gpuModels": ["T4", model]})));
        assert_eq!(filtered.node_names.len(), usize::from(fits), "{model}");
    }
    cluster.refuses(&member("a", 1, json!({"gpuModels": ["h100", "L4\n\u{1b}"]})), "of the model H100 or L4 (");
}

#[test]
fn a_pod_too_large_for_every_gpu_is_told_the_largest() {
    let mut cluster = Cluster::new(&[&[15, 23], &[15, 15, 15]]);
    cluster.refuses(&share("a", 30), "large enough for 30 GiB (the largest can give 23 GiB");
    cluster.refuses(&pod("b", &[(MEMORY_RESOURCE, 12), (MEMORY_RESOURCE, 12)]), "large enough for 24 GiB");
    cluster.refuses(&pod("c", &[(MEMORY_RESOURCE, u32::MAX), (MEMORY_RESOURCE, 2)]), "large enough");
    cluster.refuses(&whole("d", 4), "fewer GPUs");
}

#[test]
fn a_gpu_is_whole_or_shared_and_the_label_can_fix_which() {
    let mut cluster = Cluster::new(&[&[15, 15]]);
    assert_eq!([whole("w1", 1), share("a1", 10)].map(|pod| cluster.place(pod)), ["n-0", "n-1"]);
    cluster.refuses(&whole("w2", 1), "no room for 1 whole GPU");
    cluster.refuses(&share("a2", 10), "no GPU has room for 10 GiB");
    cluster.remove("w1");
    cluster.report(|node| node.status.as_mut().unwrap().fixed_mode = Some(Mode::Shared));
    cluster.refuses(&whole("w2", 1), "allows no whole GPUs");
    cluster.report(|node| node.status.as_mut().unwrap().fixed_mode = Some(Mode::Whole));
    cluster.refuses(&share("a2", 1), "allows no shares");
}

#[test]
fn an_init_container_hands_its_whole_gpu_on() {
    let mut pod = pod("a", &[(WHOLE_RESOURCE, 1), (MEMORY_RESOURCE, 4)]);
    let spec = pod.spec.as_mut().unwrap();
    spec.init_containers = Some(vec![spec.containers[0].clone()]);
    assert_eq!(Cluster::new(&[&[15, 15]]).place(pod), "n-1,n-0");
}

#[test]
fn a_gpu_is_full_when_its_contexts_are() {
    let mut cluster = Cluster::new(&[&[15]]);
    cluster.run(share("a1", 1), "n-0");
    cluster.report(|node| {
        gpus(node)[0].tenants =
            vec![Tenant { pod_uid: "a1".into(), limit_gib: Some(1), processes: 47, ..Tenant::default() }];
    });
    cluster.place(share("a2", 1));
    cluster.refuses(&share("a3", 1), "no MPS contexts left");
}

#[test]
fn a_node_takes_no_pod_that_its_kubelet_would_fail() {
    let mut cluster = Cluster::new(&[&[15]]);
    cluster.report(|node| gpus(node)[0].health = Health::Faulted);
    cluster.refuses(&share("a", 1), "healthy");
    cluster.report(|node| gpus(node)[0].health = Health::Healthy);
    let offering = |gib| serde_json::from_value(json!({"status": {"allocatable": {MEMORY_RESOURCE: gib}}})).unwrap();
    cluster.state.set_node("n", Some(&offering("0")));
    cluster.refuses(&share("a", 1), "not offering");
    cluster.state.set_node("n", Some(&offering("2k")));
    assert_eq!(cluster.filter(&share("a", 1)).node_names, ["n"]);
    cluster.report(|node| node.status.as_mut().unwrap().conditions[0].status = "False".into());
    cluster.refuses(&share("a", 1), "not offering");
}

#[test]
fn under_a_shared_name_whole_gpus_of_other_nodes_pass_without_a_plan() {
    let settings = PlacementSettings { whole_gpu_resource: "nvidia.com/gpu".into(), ..PlacementSettings::default() };
    for (mut cluster, resource, passes) in
        [(Cluster::with(settings, &[]), "nvidia.com/gpu", true), (Cluster::new(&[]), WHOLE_RESOURCE, false)]
    {
        cluster.see(&pod("w", &[(resource, 1)]));
        cluster.see(&share("a", 1));
        assert_eq!(cluster.state.reserve(&key("w"), "theirs").unwrap().is_ok(), passes);
        assert!(cluster.state.pod(&key("w")).unwrap().plan.is_empty());
        assert!(cluster.state.reserve(&key("a"), "theirs").unwrap().is_err());
    }
}

fn renamed() -> Cluster {
    Cluster::with(
        PlacementSettings { whole_gpu_resource: "nvidia.com/gpu".into(), ..PlacementSettings::default() },
        &[&[15]],
    )
}

#[test]
fn a_running_pod_keeps_its_whole_gpu_when_the_resource_is_renamed() {
    let mut cluster = renamed();
    cluster.run(whole("old", 1), "n-0");
    cluster.refuses(&share("a", 1), "room");
    cluster.refuses(&pod("new", &[("nvidia.com/gpu", 1)]), "room");
    cluster.remove("old");
    assert_eq!(cluster.place(share("a", 1)), "n-0");
}

#[test]
fn a_gpu_held_under_a_former_resource_is_taken_and_the_others_are_not() {
    // Placement knows a pod that has the default name, and none that has another.
    for former in [WHOLE_RESOURCE, "example.com/gpu"] {
        let settings = PlacementSettings { whole_gpu_resource: "nvidia.com/gpu".into(), ..Default::default() };
        let mut cluster = Cluster::with(settings, &[&[15, 15]]);
        let (mut offered, _) = node("n", &[("A100", 15); 2]);
        let allocatable = offered.status.as_mut().unwrap().allocatable.as_mut().unwrap();
        allocatable.insert("nvidia.com/gpu".into(), serde_json::from_value(json!("1")).unwrap());
        cluster.state.set_node("n", Some(&offered));
        cluster.run(pod("old", &[(former, 1)]), "n-0");
        let tenant = gpushare_api::node::Tenant {
            pod_uid: "old".into(),
            former_resource: Some(former.into()),
            ..Default::default()
        };
        cluster.report(|report| report.status.as_mut().unwrap().gpus[0].tenants.push(tenant));
        assert_eq!(cluster.place(pod("new", &[("nvidia.com/gpu", 1)])), "n-1");
        cluster.refuses(&share("a", 1), "room");
    }
}

#[test]
fn a_node_that_lost_its_label_is_ours_until_its_gpu_node_is_gone() {
    let mut cluster = renamed();
    cluster.run(share("a", 1), "n-0");
    let (mut unlabelled, _) = node("n", &[("A100", 15)]);
    unlabelled.metadata.labels = None;
    cluster.state.set_node("n", Some(&unlabelled));
    let queue = pod("w", &[("nvidia.com/gpu", 1)]);
    cluster.refuses(&queue, "room");
    cluster.state.set_gpu_node("n", None);
    assert_eq!(cluster.filter(&queue).node_names, ["n"]);
}

#[test]
fn a_pod_that_asks_for_no_gpus_by_name_can_be_bound_anywhere() {
    let mut cluster = Cluster::new(&[]);
    cluster.see(&whole("none", 0));
    assert_eq!(cluster.state.reserve(&key("none"), "any"), Some(Ok(())));
}

#[test]
fn a_gpu_whose_faults_repeat_is_used_only_when_no_other_has_room() {
    let mut cluster = Cluster::new(&[&[15], &[15]]);
    cluster.run(share("a1", 2), "n-0");
    cluster.report(|node| gpus(node)[0].faults_repeat = true);
    assert_eq!([cluster.place(share("b1", 10)), cluster.place(share("b2", 10))], ["o-0", "n-0"]);
}

#[test]
fn memory_of_processes_without_a_share_is_not_handed_out() {
    let mut cluster = Cluster::new(&[&[15]]);
    cluster.report(|node| gpus(node)[0].external_gib = 13);
    cluster.refuses(&share("a1", 3), "processes that have no share");
    cluster.refuses(&whole("w", 1), "processes that have no share");
    assert_eq!(cluster.place(share("b1", 2)), "n-0");
    cluster.refuses(&share("c1", 14), "no GPU has room");

    let mut cluster = Cluster::new(&[&[15]]);
    cluster.report(|node| gpus(node)[0].external_gib = 1);
    assert_eq!(cluster.place(whole("w", 1)), "n-0");
}

#[test]
fn a_pod_is_quarantined_on_any_node_only_while_its_template_is_that_of_a_cause() {
    let mut cluster = Cluster::new(&[&[15], &[15]]);
    cluster.report(|node| gpus(node)[0].quarantined_templates = vec!["set/1".into()]);
    for (revision, expected) in [("1", true), ("2", false)] {
        let mut pod = share("a1", 2);
        let owner =
            json!([{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "a", "uid": "set", "controller": true}]);
        pod.metadata.owner_references = serde_json::from_value(owner).unwrap();
        pod.metadata.labels.get_or_insert_default().insert("controller-revision-hash".into(), revision.into());
        cluster.see(&pod);
        assert_eq!(cluster.state.is_quarantined(cluster.state.pod(&key("a1")).unwrap()), expected);
    }
}
