//! Admission, against the files in `fixtures/` and against random pods.

mod properties;

use std::{fs, path::Path};

use gpushare_api::{GpuShareSpec, record::AdmittedShare};
use gpushare_operator::admission::{NamespaceObjects, Settings, admit};
use k8s_openapi::api::core::v1::{LimitRangeItem, Pod};
use serde::Deserialize;
use serde_json::{Value, json};

fn settings() -> Settings {
    let resources = json!({"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": {"cpu": "100m", "memory": "64Mi"}});
    from(json!({
        "wholeGpuResource": "gpushare.dev/gpu",
        "schedulerName": "gpushare",
        "runtimeClassName": "nvidia",
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "shmSize": "2Gi",
        "sidecar": {"image": "gpushare:1", "imagePullPolicy": "IfNotPresent", "resources": resources},
    }))
}

fn from<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// A namespace with the share `s`.
fn objects(share: Option<GpuShareSpec>, limits: Vec<LimitRangeItem>) -> NamespaceObjects {
    NamespaceObjects { share: share.map(|spec| AdmittedShare { name: "s".into(), spec }), limits, ..Default::default() }
}

/// A pod with this one container after its admission to the share, and the warnings.
fn admitted_to(share: &Value, container: Value) -> (Value, Vec<String>) {
    let mut pod = json!({"metadata": {"labels": {"gpushare.dev/share": "s"}}, "spec": {"containers": [container]}});
    let admitted = admit(&from(pod.clone()), &objects(Some(from(share.clone())), vec![]), &settings()).unwrap();
    json_patch::patch(&mut pod, &admitted.patch).unwrap();
    (pod, admitted.warnings)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fixture {
    share: Option<GpuShareSpec>,
    #[serde(default)]
    limits: Vec<LimitRangeItem>,
    pod: Pod,
    /// Each operation that is expected, as `[op, path, value]`. A value of `...` stands for any.
    patch: Vec<(String, String, Value)>,
    #[serde(default)]
    warnings: Vec<String>,
}

#[test]
fn each_fixture_gets_its_patch() {
    let files: Vec<_> =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/admission/fixtures").read_dir().unwrap().collect();
    assert!(!files.is_empty());
    for path in files.into_iter().map(|file| file.unwrap().path()) {
        let fixture: Fixture = serde_saphyr::from_str(&fs::read_to_string(&path).unwrap()).unwrap();
        let admitted = admit(&fixture.pod, &objects(fixture.share, fixture.limits), &settings()).unwrap();
        let operations: Vec<Value> = from(json!(admitted.patch));
        for (found, (op, pointer, value)) in operations.iter().zip(&fixture.patch) {
            let value = if value == "..." { &found["value"] } else { value };
            assert_eq!(json!([found["op"], found["path"], found["value"]]), json!([op, pointer, value]), "{path:?}");
        }
        assert_eq!((operations.len(), admitted.warnings), (fixture.patch.len(), fixture.warnings), "{path:?}");
    }
}

#[test]
fn the_sidecar_has_a_cpu_limit_only_where_a_quota_or_a_range_could_demand_one() {
    let cpu_limit = |limits: [Value; 2], ranges: Value| {
        let [first, second] = limits.map(|limits| json!({"requests": {"cpu": "500m"}, "limits": limits}));
        let containers = json!([{"name": "a", "resources": first}, {"name": "b", "resources": second}]);
        let pod =
            from(json!({"metadata": {"labels": {"gpushare.dev/share": "s"}}, "spec": {"containers": containers}}));
        let share = from(json!({"memory": "2Gi", "containers": ["a"]}));
        let patch = json!(admit(&pod, &objects(Some(share), from(ranges)), &settings()).unwrap().patch);
        let added = patch.as_array().unwrap().iter().find(|edit| edit["path"] == "/spec/initContainers").unwrap();
        added["value"][0]["resources"]["limits"]["cpu"].clone()
    };
    assert_eq!(cpu_limit([json!({"cpu": "1"}), json!({"cpu": "1"})], json!([])), "100m");
    assert_eq!(cpu_limit([json!({"cpu": "1"}), json!({})], json!([])), Value::Null);
    assert_eq!(cpu_limit([json!({}), json!({})], json!([{"type": "Container", "max": {"cpu": "2"}}])), "100m");
}

#[test]
fn the_preload_library_is_mounted_unless_spawn_is_never_and_sizing_is_not_on() {
    let (spawn, sizing) = ("GPUSHARE_PYTHON_SPAWN", "GPUSHARE_ENGINE_SIZING");
    for (mut share, own, expected) in [
        (json!({}), None, (json!({spawn: "auto"}), true)),
        (json!({"pythonSpawn": "Strict"}), None, (json!({spawn: "strict"}), true)),
        (json!({"engineSizing": false}), None, (json!({spawn: "auto", sizing: "off"}), true)),
        (json!({"pythonSpawn": "Never"}), None, (json!({spawn: "never"}), false)),
        (json!({"pythonSpawn": "Never", "engineSizing": false}), None, (json!({spawn: "never", sizing: "off"}), false)),
        (json!({"pythonSpawn": "Never", "engineSizing": true}), None, (json!({spawn: "never", sizing: "on"}), true)),
        (json!({"pythonSpawn": "Never"}), Some((sizing, "on")), (json!({spawn: "never", sizing: "on"}), true)),
        (json!({"engineSizing": true}), Some((spawn, "never")), (json!({spawn: "never", sizing: "on"}), true)),
        (
            json!({"pythonSpawn": "Never", "engineSizing": true}),
            Some((sizing, "off")),
            (json!({spawn: "never", sizing: "off"}), false),
        ),
    ] {
        share["memory"] = "2Gi".into();
        let env = Vec::from_iter(own.map(|(name, value)| json!({"name": name, "value": value})));
        let pod = admitted_to(&share, json!({"name": "main", "env": env})).0;
        let container = &pod["spec"]["containers"][0];
        let variables = container["env"].as_array().unwrap().iter();
        let variables = variables.map(|variable| (variable["name"].as_str().unwrap(), variable["value"].clone()));
        let preloads = container["volumeMounts"].to_string().contains("/etc/ld.so.preload");
        assert_eq!((Value::from_iter(variables), preloads), expected, "{share} with {own:?}");
    }
}

#[test]
fn a_compute_limit_that_depends_on_the_gpu_starts_safe_and_can_be_replaced_at_bind() {
    let (name, annotation) = ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "gpushare.dev/compute-limit-percent");
    let share = json!({"memory": "2Gi", "computeLimitPercent": 43, "pythonSpawn": "Never"});
    let (pod, warnings) = admitted_to(&share, json!({"name": "main"}));
    let source = json!({"fieldRef": {"fieldPath": format!("metadata.annotations['{annotation}']")}});
    assert_eq!(pod["spec"]["containers"][0]["env"][0], json!({"name": name, "valueFrom": source}));
    assert_eq!((&pod["metadata"]["annotations"][annotation], warnings.len()), (&json!("27"), 0));

    let mut copy = pod.clone();
    copy["metadata"]["annotations"][annotation] = "43".into();
    let again = admit(&from(copy.clone()), &objects(Some(from(share.clone())), vec![]), &settings()).unwrap();
    json_patch::patch(&mut copy, &again.patch).unwrap();
    assert_eq!((copy, again.warnings.len()), (pod, 0));

    let own = json!({"name": name, "value": "43"});
    let (pod, warnings) = admitted_to(&share, json!({"name": "main", "env": [own]}));
    assert_eq!(pod["spec"]["containers"][0]["env"][0], own);
    assert!(pod["metadata"]["annotations"][annotation].is_null());
    assert!(warnings[0].contains("sets CUDA_MPS_ACTIVE_THREAD_PERCENTAGE itself"), "{warnings:?}");
}

#[test]
fn a_share_that_bursts_keeps_its_own_limit_beside_a_cap_that_is_safe() {
    let burst = |limit: u32, own_env: Value| {
        let share = json!({"memory": "2Gi", "computeLimitPercent": limit, "computeBurst": true});
        let (pod, _) = admitted_to(&share, json!({"name": "main", "env": own_env}));
        let env = pod["spec"]["containers"][0]["env"].as_array().unwrap().clone();
        let value = |name| env.iter().find(|each| each["name"] == name).map_or(Value::Null, |v| v["value"].clone());
        let cap = &pod["metadata"]["annotations"]["gpushare.dev/compute-limit-percent"];
        json!([value("GPUSHARE_COMPUTE_BURST"), value("GPUSHARE_BURST_LIMIT_PERCENT"), cap])
    };
    assert_eq!(burst(76, json!([])), json!(["on", "76", "51"]));
    assert_eq!(burst(25, json!([])), json!(["on", null, null]));
    let own_cap = json!([{"name": "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "value": "12"}]);
    assert_eq!(burst(76, own_cap), json!(["on", null, null]));
}

#[test]
fn a_refusal_quotes_the_pods_text_so_that_it_cannot_drive_a_terminal() {
    let pod = from(json!({"metadata": {"labels": {"gpushare.dev/share": "a\u{1b}[2J\nb"}}}));
    let message = admit(&pod, &NamespaceObjects::default(), &settings()).unwrap_err().to_string();
    assert!(message.contains(r#""a\u{1b}[2J\nb""#), "{message}");
}
