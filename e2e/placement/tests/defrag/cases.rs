//! What the random clusters leave out: rarer obstacles, the scheduling reason, the hold's expiry and the search's limit.

use std::time::Duration;

use gpushare_operator::placement::{
    defrag::{NoPlan, Planner, advice, movable::Obstacle},
    queue::Step,
};
use k8s_openapi::{DeepMerge, api::core::v1::Pod};
use placement_trials::objects;
use serde_json::{Value, from_value, json};

use super::world::{Machine, Workload, World, holding};

const STEPS: usize = 100_000;

fn large() -> Workload {
    Workload::new("large", 12)
}

/// 9 GiB are free on each of two GPUs. Only `small`, on n-0, can move, and only to `other_gpu`.
fn fragmented(small: Workload, other_gpu: &str) -> World {
    let sizes: &[(&str, &[u32])] = if other_gpu == "n-1" { &[("n", &[15, 15])] } else { &[("n", &[15]), ("o", &[15])] };
    let mut world = World::new(sizes.iter().map(|(name, gpus)| Machine::new(name, gpus, "x", false)).collect(), None);
    world.run(small, "n-0");
    world.run(Workload { controller: None, ..Workload::new("tall", 6) }, other_gpu);
    world
}

fn change(world: &mut World, workload: &Workload, gpu: &str, changes: Value) {
    let mut pod = workload.pod();
    objects::bind(&mut pod, &gpu[..1], gpu);
    objects::start(&mut pod);
    pod.merge_from(from_value::<Pod>(changes).unwrap());
    world.see(&pod);
}

fn reason(world: &mut World, pod: &Pod) -> String {
    world.filter(pod, vec!["n".into()]).unwrap_err()
}

/// The number of pods that are retried after so many more seconds.
fn retries(world: &mut World, seconds: u64) -> usize {
    world.now += Duration::from_secs(seconds);
    let steps = world.queue.steps(&mut world.state, &world.budgets, world.now);
    assert!(steps.iter().all(|step| matches!(step, Step::Requeue(_))));
    steps.len()
}

#[test]
fn a_pod_goes_to_another_node_only_where_it_is_known_to_run() {
    let required =
        |kind: &str, rule: Value| json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": rule}}});
    let on_nodes = |term: Value| required("nodeAffinity", json!({"nodeSelectorTerms": [term]}));
    let pool = |operator: &str| {
        on_nodes(json!({"matchExpressions": [{"key": "pool", "operator": operator, "values": ["x"]}]}))
    };
    let pods =
        json!([{"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"guarded": "false"}}}]);
    let spread = json!([{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}]);
    for (spec, on_own_node, on_another) in [
        (json!({"volumes": [{"name": "v", "emptyDir": {}}]}), true, true),
        (pool("In"), true, true),
        (pool("NotIn"), false, false),
        (on_nodes(json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]})), true, false),
        (json!({"volumes": [{"name": "v", "hostPath": {"path": "/models"}}]}), true, false),
        (json!({"containers": [{"name": "c0", "ports": [{"containerPort": 80, "hostPort": 80}]}]}), true, false),
        (json!({"containers": [{"name": "c0", "resources": {"requests": {"rdma/nic": "1"}}}]}), true, false),
        (json!({"containers": [{"name": "c0", "resources": {"requests": {"memory": "1Gi"}}}]}), true, false),
        (required("podAntiAffinity", pods.clone()), true, false),
        (required("podAffinity", pods.clone()), false, false),
        (json!({"topologySpreadConstraints": spread}), false, false),
    ] {
        let moves = ["n-1", "o-0"].map(|other_gpu| {
            let mut world = fragmented(Workload::new("small", 6), other_gpu);
            change(&mut world, &Workload::new("small", 6), "n-0", json!({"spec": spec}));
            world.plan(&large(), STEPS).is_ok()
        });
        assert_eq!(moves, [on_own_node, on_another], "{spec}");
    }
    let mut world = fragmented(Workload::new("small", 6), "o-0");
    let tall = Workload { controller: None, ..Workload::new("tall", 6) };
    change(&mut world, &tall, "o-0", json!({"spec": required("podAntiAffinity", pods)}));
    assert_eq!(world.plan(&large(), STEPS), Err(NoPlan::Impossible));
}

#[test]
fn where_there_is_no_plan_the_obstacle_is_named() {
    let small = || Workload::new("small", 6);
    let annotated = json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}});
    for (workload, changes, obstacle) in [
        (Workload { controller: None, ..small() }, json!({}), Obstacle::NoController),
        (Workload { controller: Some("Job"), ..small() }, json!({}), Obstacle::Job),
        (Workload { guarded: true, ..small() }, json!({}), Obstacle::Budget),
        (Workload { priority: 1, ..small() }, json!({}), Obstacle::HigherPriority),
        (small(), annotated, Obstacle::Annotated),
    ] {
        let mut world = fragmented(workload.clone(), "n-1");
        change(&mut world, &workload, "n-0", changes);
        world.allow_disruptions("a", 0);
        assert_eq!(world.plan(&large(), STEPS), Err(NoPlan::Impossible));
        let planner = Planner { cluster: &world.state, budgets: &world.budgets, obstacle: &|_| None, max_steps: STEPS };
        let found = planner.obstacles(world.state.pod(&large().key()).unwrap(), &["n".into()]);
        assert_eq!(Vec::from_iter(found.iter().map(|(pod, why)| (pod.uid.as_str(), *why))), [("small", obstacle)]);
    }
}

#[test]
fn no_room_is_made_that_a_pod_of_higher_priority_would_take() {
    let mut world = fragmented(Workload::new("small", 6), "n-1");
    world.see(&Workload { priority: 1, ..Workload::new("too-large", 20) }.pod());
    assert!(world.plan(&large(), STEPS).is_ok());
    world.see(&Workload { priority: 1, ..Workload::new("urgent", 13) }.pod());
    assert_eq!(world.plan(&large(), STEPS), Err(NoPlan::Impossible));
}

#[test]
fn the_reason_names_the_pod_to_move_for_as_long_as_that_is_true() {
    let (mut world, pod) = (fragmented(Workload { guarded: true, ..Workload::new("small", 6) }, "n-1"), large().pod());
    assert!(!reason(&mut world, &pod).contains("defrag"), "filter must not search");
    assert_eq!(retries(&mut world, 0), 1);
    let text = reason(&mut world, &pod);
    assert!(text.contains("no GPU has room for 12 GiB now (moving pod small off GPU n/0 would make room"), "{text}");
    assert_eq!(advice::node_in(&text), Some("n"));
    assert_eq!([1, 10, 10].map(|seconds| retries(&mut world, seconds)), [0; 3], "the same plan costs no write");

    world.allow_disruptions("a", 0);
    assert_eq!([1, 5].map(|seconds| retries(&mut world, seconds)), [0, 1]);
    assert!(!reason(&mut world, &pod).contains("defrag"));
}

#[test]
fn the_reason_does_not_name_another_namespaces_pod() {
    let mut world = fragmented(Workload { namespace: "secret", ..Workload::new("hidden", 6) }, "n-1");
    reason(&mut world, &large().pod());
    retries(&mut world, 0);
    let text = reason(&mut world, &large().pod());
    assert!(text.contains("moving a pod of another namespace") && !text.contains("secret") && !text.contains("hidden"));
}

#[test]
fn few_of_many_replicas_are_written_to() {
    let mut world = fragmented(Workload::new("small", 6), "n-1");
    for number in 0..100 {
        reason(&mut world, &Workload { name: format!("large-{number}"), ..large() }.pod());
    }
    assert_eq!([0, 0, 1, 1, 1, 10].map(|seconds| retries(&mut world, seconds)), [1, 1, 2, 3, 3, 3]);
}

#[test]
fn held_gpus_are_given_back_unless_the_hold_is_renewed() {
    let mut world = fragmented(Workload::new("small", 6), "n-1");
    world.run(Workload::new("filler", 9), "n-1");
    let has_room = |world: &mut World, priority| {
        let request = world.state.request_of(&Workload { priority, ..Workload::new("other", 1) }.pod());
        world.state.fit(&<_>::default(), world.state.fit_input(&request), "n").is_ok()
    };
    assert!(reason(&mut world, &holding(&large(), "n-0", "1")).contains(advice::UNDER_WAY));
    assert!(!has_room(&mut world, 0) && has_room(&mut world, 1));
    assert_eq!([0, 25].map(|seconds| retries(&mut world, seconds)), [0, 0]);
    world.see(&holding(&large(), "n-0", "2"));
    assert_eq!([0, 25].map(|seconds| retries(&mut world, seconds)), [0, 0]);
    assert!(!has_room(&mut world, 0));
    assert_eq!(retries(&mut world, 6), 1, "the reason must stop saying that pods are being moved");
    assert!(has_room(&mut world, 0));
    world.see(&holding(&large(), "n-0", "3"));
    assert!(!has_room(&mut world, 0));
}

#[test]
fn a_search_among_very_many_sets_finds_a_plan_or_stops_at_its_limit() {
    let mut world = World::new(vec![Machine::new("n", &[47, 8], "x", false)], None);
    (0..40).for_each(|number| world.run(Workload::new(&format!("tiny-{number}"), 1), "n-0"));
    assert_eq!(world.plan(&Workload::new("large", 15), STEPS).unwrap().moves.len(), 8);
    // Each of the 77 million sets of eight now fails only at its last pod.
    world.run(Workload { controller: None, ..Workload::new("bare", 1) }, "n-1");
    assert_eq!(world.plan(&Workload::new("large", 15), STEPS), Err(NoPlan::SearchLimit));
}
