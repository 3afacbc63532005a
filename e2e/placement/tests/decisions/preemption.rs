//! Which pods are evicted for one of higher priority, and which pod gets the capacity.

use std::time::Duration;

use gpushare_api::names::NOMINATED_NODE_ANNOTATION;
use gpushare_operator::placement::{cluster::PlacementSettings, extender};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use placement_trials::objects::{SOME_TIME, with_priority};
use serde_json::json;

use super::fixture::{Cluster, key, member, share, whole};

/// One node of two GPUs with 15 GiB, and pods as (name, GiB, priority, GPU).
fn busy(pods: &[(&str, u32, i32, &str)]) -> Cluster {
    let mut cluster = Cluster::new(&[&[15, 15]]);
    for (name, gib, priority, gpu) in pods {
        let mut pod = with_priority(share(name, *gib), *priority);
        pod.labels_mut().insert("app".into(), name[..1].into());
        cluster.run(pod, gpu);
    }
    cluster
}

fn steps_for(cluster: &mut Cluster, pod: Pod) -> Vec<String> {
    assert!(cluster.filter(&with_priority(pod, 10)).node_names.is_empty());
    cluster.steps()
}

#[test]
fn only_pods_whose_eviction_makes_room_on_one_gpu_are_evicted() {
    let pods = [("a", 5, 0, "n-0"), ("b", 10, 10, "n-0"), ("c", 2, 0, "n-1"), ("d", 6, 1, "n-1"), ("e", 7, 2, "n-1")];
    assert_eq!(steps_for(&mut busy(&pods), share("x", 8)), ["end [c d] on n for x"]);
    assert_eq!(steps_for(&mut busy(&pods), share("x", 6)), ["end [d] on n for x"]);
    assert_eq!(steps_for(&mut busy(&pods), share("x", 5)), ["end [a] on n for x"]);
    assert_eq!(steps_for(&mut busy(&pods), whole("x", 1)), ["end [c d e] on n for x"]);
    assert_eq!(
        steps_for(&mut busy(&pods), member("x", 1, json!({"isolation": "PerShare"}))),
        ["end [c d e] on n for x"]
    );
    assert_eq!(steps_for(&mut busy(&pods), whole("x", 2)), [""; 0]);
}

#[test]
fn it_preempts_where_the_nodes_sum_fits_but_no_gpu_does() {
    let mut cluster = busy(&[("a", 11, 1, "n-0"), ("b", 11, 0, "n-1")]);
    assert_eq!(steps_for(&mut cluster, share("x", 8)), ["end [b] on n for x"]);
}

#[test]
fn nothing_is_evicted_for_a_pod_that_never_preempts_or_on_an_old_filter_result() {
    let mut cluster = busy(&[("a", 15, 0, "n-0"), ("b", 15, 0, "n-1")]);
    let mut non_preempting = share("x", 8);
    non_preempting.spec.as_mut().unwrap().preemption_policy = Some("Never".into());
    assert_eq!(steps_for(&mut cluster, non_preempting), [""; 0]);
    cluster.filter(&with_priority(share("y", 8), 10));
    cluster.now += Duration::from_secs(3);
    assert_eq!(cluster.steps(), ["wake y"]);
}

#[test]
fn a_long_queue_does_not_hide_the_pod_that_was_just_refused() {
    let mut cluster = busy(&[("a", 15, 0, "n-0"), ("b", 15, 10, "n-1")]);
    (0..200).for_each(|number| drop(cluster.filter(&with_priority(share(&format!("x{number}"), 8), 10))));
    cluster.now += Duration::from_secs(3);
    assert_eq!(steps_for(&mut cluster, share("x0", 8)).last().unwrap(), "end [a] on n for x0");
}

#[test]
fn a_new_pod_of_the_same_name_inherits_no_right_to_preempt() {
    let mut cluster = busy(&[("a", 15, 0, "n-0"), ("b", 15, 0, "n-1")]);
    cluster.filter(&with_priority(share("x", 8), 10));
    let mut namesake = share("x", 8);
    namesake.metadata.uid = Some("another".into());
    cluster.see(&namesake);
    assert_eq!(cluster.steps(), [""; 0]);
}

#[test]
fn a_preemption_that_the_api_server_refused_backs_off_and_holds_no_one_up() {
    let mut cluster = busy(&[("a", 15, 0, "n-0"), ("b", 12, 10, "n-1"), ("c", 3, 10, "n-1")]);
    cluster.filter(&share("small", 3));
    cluster.filter(&with_priority(share("x", 8), 10));
    cluster.queue.mark_preemption_failed(&key("x"), cluster.now);
    cluster.remove("c");
    assert_eq!(cluster.steps(), ["wake small"]);
    cluster.now += Duration::from_secs(11);
    assert_eq!(cluster.steps(), ["wake x", "wake small"]);
}

#[test]
fn disruption_budgets_hold() {
    for (allowed, gib, expected) in
        [(2, 10, Some("a1 a2")), (1, 10, None), (1, 5, Some("a1")), (0, 5, Some("b")), (0, 10, None)]
    {
        let pods =
            [("a1", 5, 0, "n-0"), ("a2", 5, 0, "n-0"), ("c", 5, 10, "n-0"), ("b", 5, 1, "n-1"), ("d", 10, 10, "n-1")];
        let mut cluster = busy(&pods);
        let status =
            json!({"disruptionsAllowed": allowed, "currentHealthy": 2, "desiredHealthy": 0, "expectedPods": 2});
        let budget = json!({"spec": {"selector": {"matchLabels": {"app": "a"}}}, "status": status});
        cluster.budgets.set(&key("budget"), Some(&serde_json::from_value(budget).unwrap()));
        let expected: Vec<_> = expected.iter().map(|victims| format!("end [{victims}] on n for x")).collect();
        assert_eq!(steps_for(&mut cluster, share("x", gib)), expected, "{allowed} allowed, {gib} GiB");
    }
}

#[test]
fn freed_room_is_kept_for_the_nominated_pod_but_not_for_ever() {
    let mut cluster = busy(&[("c", 15, 10, "n-1")]);
    for name in ["a", "b"] {
        let mut victim = share(name, 7);
        victim.metadata.deletion_timestamp = Some(SOME_TIME);
        cluster.run(victim, "n-0");
    }
    let mut nominated_pod = with_priority(share("x", 12), 10);
    nominated_pod.annotations_mut().insert(NOMINATED_NODE_ANNOTATION.into(), "n".into());
    cluster.refuses(&nominated_pod, "ending to make room");
    assert_eq!(cluster.steps(), [""; 0]);
    cluster.remove("a");
    cluster.refuses(&share("replacement", 7), "room");
    assert_eq!(cluster.filter(&with_priority(share("higher", 7), 11)).node_names, ["n"]);
    cluster.remove("b");
    assert_eq!(cluster.steps(), ["wake x"]);
    cluster.queue.mark_requeued(&key("x"), cluster.now);
    cluster.now += Duration::from_secs(31);
    assert_eq!(cluster.steps(), ["wake replacement"]);
}

#[test]
fn the_schedulers_own_victims_are_topped_up_or_their_node_is_dropped() {
    let mut cluster = busy(&[("a", 5, 0, "n-0"), ("b", 5, 1, "n-0"), ("c", 5, 10, "n-0"), ("d", 15, 10, "n-1")]);
    let victims = |uids: &[&str]| json!({"n": {"Pods": uids.iter().map(|uid| json!({"UID": uid})).collect::<Vec<_>>(), "NumPDBViolations": 0}});
    for (gib, expected) in [(5, victims(&["b"])), (10, victims(&["b", "a"])), (11, json!({}))] {
        let args = json!({"Pod": with_priority(share("x", gib), 10), "NodeNameToVictims": null, "NodeNameToMetaVictims": victims(&["b"])});
        let answer = extender::preempt(
            &cluster.state,
            &mut cluster.queue,
            &cluster.budgets,
            serde_json::from_value(args).unwrap(),
            cluster.now,
        );
        assert_eq!(serde_json::to_value(answer).unwrap(), json!({"NodeNameToMetaVictims": expected}));
    }
}

#[test]
fn the_schedulers_own_victims_spend_disruption_budgets() {
    for (allowed, expected) in [(2, Some("a1 a2")), (1, None)] {
        let mut cluster = busy(&[("a1", 7, 0, "n-0"), ("a2", 7, 0, "n-0"), ("c", 15, 10, "n-1")]);
        let status =
            json!({"disruptionsAllowed": allowed, "currentHealthy": 2, "desiredHealthy": 0, "expectedPods": 2});
        let budget = json!({"spec": {"selector": {"matchLabels": {"app": "a"}}}, "status": status});
        cluster.budgets.set(&key("budget"), Some(&serde_json::from_value(budget).unwrap()));
        assert_eq!(cluster.add_victims(&with_priority(share("x", 10), 10), "n", &["a1"]).as_deref(), expected);
    }
}

/// Pod a fills node n and pod b node o. The pod x outranks both, and lacks CPU on o.
fn two_candidate_nodes() -> (Cluster, Pod) {
    let mut cluster = Cluster::new(&[&[15], &[15]]);
    cluster.run(share("a", 15), "n-0");
    cluster.run(share("b", 15), "o-0");
    let pod = with_priority(share("x", 8), 10);
    cluster.filter_on(&pod, "n");
    (cluster, pod)
}

fn terminating(mut pod: Pod) -> Pod {
    pod.metadata.deletion_timestamp = Some(SOME_TIME);
    pod
}

#[test]
fn the_scheduler_evicts_no_pod_elsewhere_while_we_make_room() {
    let (mut cluster, mut pod) = two_candidate_nodes();
    assert_eq!(cluster.steps(), ["end [a] on n for x"]);
    assert_eq!(cluster.add_victims(&pod, "o", &["b"]), None);
    pod.annotations_mut().insert(NOMINATED_NODE_ANNOTATION.into(), "n".into());
    cluster.see(&pod);
    cluster.run(terminating(share("a", 15)), "n-0");
    cluster.now += Duration::from_secs(6);
    assert_eq!(cluster.add_victims(&pod, "o", &["b"]), None);
    assert_eq!(cluster.add_victims(&pod, "n", &["cpu"]).as_deref(), Some("cpu"));
}

#[test]
fn we_evict_no_pod_elsewhere_while_the_scheduler_makes_room() {
    let (mut cluster, mut pod) = two_candidate_nodes();
    assert_eq!(cluster.add_victims(&pod, "o", &["b"]).as_deref(), Some("b"));
    assert_eq!(cluster.steps(), [""; 0]);
    pod.status.get_or_insert_default().nominated_node_name = Some("o".into());
    cluster.run(terminating(share("b", 15)), "o-0");
    cluster.now += Duration::from_secs(6);
    cluster.filter_on(&pod, "n");
    assert_eq!(cluster.steps(), [""; 0]);
    cluster.remove("b");
    assert_eq!(cluster.steps(), [""; 0]);
    cluster.run(with_priority(share("higher", 15), 11), "o-0");
    assert_eq!(cluster.steps(), ["end [a] on n for x"], "its room was taken");
}

#[test]
fn at_the_limit_on_isolation_a_pod_takes_over_a_gpu_that_its_namespace_has_isolated() {
    let alone = |name| member(name, 4, json!({"isolation": "PerShare"}));
    let limited = |limit| {
        let settings = PlacementSettings { max_isolated_gpus: Some(limit), ..PlacementSettings::default() };
        let mut cluster = Cluster::with(settings, &[&[15, 15]]);
        let mut stranger = alone("stranger");
        stranger.metadata.namespace = Some("other".into());
        cluster.run(stranger, "n-0");
        cluster.run(with_priority(alone("a"), 1), "n-1");
        cluster
    };
    assert_eq!(steps_for(&mut limited(0), alone("x")), [""; 0], "it would still be over the limit");
    let mut cluster = limited(1);
    assert_eq!(steps_for(&mut cluster, alone("x")), ["end [a] on n for x"]);
    cluster.run(terminating(alone("a")), "n-1");
    let mut nominated_pod = with_priority(alone("x"), 10);
    nominated_pod.annotations_mut().insert(NOMINATED_NODE_ANNOTATION.into(), "n".into());
    cluster.refuses(&nominated_pod, "ending to make room");
    cluster.remove("a");
    assert_eq!(cluster.place(nominated_pod), "n-1");
}
