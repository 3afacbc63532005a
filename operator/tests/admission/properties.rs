//! What holds for every pod.

use gpushare_api::{GpuShareSpec, names::*, pod};
use gpushare_operator::admission::admit;
use k8s_openapi::api::core::v1::Pod;
use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use serde_json::{Value, json};

use crate::{from, objects, settings};

/// One choice or none from each list, merged.
fn merged(lists: Vec<Value>) -> impl Strategy<Value = Value> {
    let choice = |list| prop_oneof![Just(json!({})), select(from::<Vec<Value>>(list))];
    lists.into_iter().map(choice).collect::<Vec<_>>().prop_map(|parts| {
        let mut whole = json!({});
        parts.iter().for_each(|part| json_patch::merge(&mut whole, part));
        whole
    })
}

fn container(name: &'static str) -> impl Strategy<Value = Value> {
    let mounts = ["/dev/shm", "/dev/shm/", "/etc", "/etc/ld.so.preload", "/data"];
    merged(vec![
        json!([{"env": []}, {"env": [{"name": "PYTHONPATH", "value": "/app"}]},
               {"env": [{"name": VISIBLE_DEVICES_ENV, "value": "all"}, {"name": PYTHON_SPAWN_ENV, "value": "never"}]}]),
        json!(mounts.map(|path| json!({"volumeMounts": [{"name": "own", "mountPath": path}]}))),
        json!([{"resources": {"limits": {"cpu": "1", "memory": "1Gi"}}}, {"resources": {"requests": {"cpu": "1"}}}]),
        json!([{}, {}, {"resources": {"limits": {MEMORY_RESOURCE: "2"}}}, {"resources": {"limits": {WHOLE_RESOURCE: "1"}}}]),
    ])
    .prop_map(move |mut container| {
        container["name"] = name.into();
        container
    })
}

fn pod() -> impl Strategy<Value = Value> {
    let rest = merged(vec![
        json!([{"metadata": {"annotations": {"kubectl.kubernetes.io/default-container": "second"}}},
               {"metadata": {"annotations": {"a/b~c": "\"text\""}}}]),
        json!([{"spec": {"volumes": [{"name": "gpushare-shm"}, {"name": "gpushare-shm-2"}, {"name": "gpushare-preload"}]}}]),
        json!([{"spec": {"schedulerName": "volcano"}}, {"spec": {"runtimeClassName": "kata"}}, {"spec": {"hostIPC": true}}]),
        json!([{"spec": {"tolerations": [{"key": "gpu", "operator": "Exists"}]}}, {"spec": {"tolerations": [{"key": "x"}]}}]),
        json!([{"spec": {"aFieldOfTheFuture": {"a": [1]}}}]),
    ]);
    let others = (prop::option::of(container("second")), prop::option::of(container("native")));
    (rest, prop::bool::weighted(0.8), container("first"), others).prop_map(
        |(mut pod, joins, first, (second, native))| {
            pod["metadata"]["labels"] = if joins { json!({SHARE_LABEL: "s"}) } else { json!({}) };
            pod["spec"]["containers"] = [first].into_iter().chain(second).collect();
            if let Some(mut native) = native {
                native["restartPolicy"] = "Always".into();
                pod["spec"]["initContainers"] = json!([native]);
            }
            pod
        },
    )
}

fn share() -> impl Strategy<Value = GpuShareSpec> {
    merged(vec![
        json!([{"memoryPerProcess": "1Gi"}, {"computeLimitPercent": 25}, {"computeLimitPercent": 43}, {"computePriority": "Low"}]),
        json!([{"pythonSpawn": "Never"}, {"pythonSpawn": "Always"}, {"shmSize": "1G"}]),
        json!([{"engineSizing": true}, {"engineSizing": false}]),
        json!([{"containers": ["first"]}, {"containers": ["first", "second"]}, {"containers": ["native"]}]),
    ])
    .prop_map(|mut spec| {
        spec["memory"] = "1.5Gi".into();
        from(spec)
    })
}

/// The pod as the API server would hold it afterwards, unless it is refused.
fn admitted(pod: &Value, share: &GpuShareSpec) -> Option<Value> {
    let outcome = admit(&from(pod.clone()), &objects(Some(share.clone()), Vec::new()), &settings()).ok()?;
    let mut pod = pod.clone();
    json_patch::patch(&mut pod, &outcome.patch).unwrap();
    Some(pod)
}

/// Whether all of `old` is in `new`, lists in their order.
fn keeps(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(_), Value::Object(old)) => old.iter().all(|(field, old)| keeps(&new[field], old)),
        (Value::Array(new), Value::Array(old)) => {
            let mut new = new.iter();
            old.iter().all(|old| new.any(|new| keeps(new, old)))
        }
        _ => new == old,
    }
}

fn qos_class(pod: &Value) -> &'static str {
    let pod: Pod = from(pod.clone());
    let resources = pod::containers(&pod).map(|container| json!(container.resources));
    let pairs = resources
        .flat_map(|own| ["cpu", "memory"].map(|name| (own["requests"][name].clone(), own["limits"][name].clone())));
    let pairs: Vec<_> = pairs.collect();
    if pairs.iter().all(|(request, limit)| request.is_null() && limit.is_null()) {
        "BestEffort"
    } else if pairs.iter().all(|(request, limit)| !limit.is_null() && (request.is_null() || request == limit)) {
        "Guaranteed"
    } else {
        "Burstable"
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..ProptestConfig::default() })]

    #[test]
    fn admission_only_adds_keeps_the_qos_class_and_twice_is_once(pod in pod(), share in share()) {
        let Some(once) = admitted(&pod, &share) else { return Err(TestCaseError::reject("refused")) };
        prop_assert!(keeps(&once, &pod), "{once:#}");
        prop_assert_eq!(qos_class(&once), qos_class(&pod));
        let volumes: Vec<_> = once["spec"]["volumes"].as_array().into_iter().flatten().map(|v| &v["name"]).collect();
        prop_assert!(volumes.iter().enumerate().all(|(index, name)| !volumes[..index].contains(name)));
        prop_assert_eq!(admitted(&once, &share), Some(once));
    }

    #[test]
    fn a_container_put_first_between_two_runs_does_not_take_the_gpu(pod in pod(), share in share()) {
        let Some(mut once) = admitted(&pod, &share) else { return Err(TestCaseError::reject("refused")) };
        once["spec"]["containers"].as_array_mut().unwrap().insert(0, json!({"name": "newcomer"}));
        let twice = admitted(&once, &share).unwrap();
        prop_assert!(twice["spec"]["containers"][0]["resources"].is_null());
    }
}
