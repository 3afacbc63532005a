//! Objects that release 0.1 stored keep every field when they are read into today's types and written again.

use gpushare_api::{GpuNode, GpuShare, names::RECORD_ANNOTATION, pod, record::Record};
use k8s_openapi::api::core::v1::Pod;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

fn recorded(name: &str) -> Value {
    let file = format!("{}/../e2e/upgrade/release-0.1/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap()
}

/// Asserts that `new` has every field of `old`, with the same value. It may have more.
fn assert_contains(new: &Value, old: &Value, path: &str) {
    match old {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, field)| assert_contains(&new[name], field, &format!("{path}.{name}")));
        }
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(at, item)| assert_contains(&new[at], item, &format!("{path}[{at}]")));
        }
        _ => assert_eq!(new, old, "at {path}"),
    }
}

fn assert_round_trip<T: DeserializeOwned + Serialize>(old: &Value) {
    let typed: T = serde_json::from_value(old.clone()).unwrap();
    assert_contains(&serde_json::to_value(typed).unwrap(), old, "");
}

#[test]
fn shares_keep_every_field() {
    assert_round_trip::<GpuShare>(&recorded("share-running"));
    assert_round_trip::<GpuShare>(&recorded("share-waiting"));
}

#[test]
fn a_gpu_node_keeps_every_field() {
    assert_round_trip::<GpuNode>(&recorded("gpunode"));
}

#[test]
fn an_admitted_pod_keeps_its_share_and_its_gpu() {
    let old = recorded("pod");
    let record = old["metadata"]["annotations"][RECORD_ANNOTATION].as_str().unwrap();
    assert_round_trip::<Record>(&serde_json::from_str(record).unwrap());

    let admitted: Pod = serde_json::from_value(old).unwrap();
    let share: GpuShare = serde_json::from_value(recorded("share-running")).unwrap();
    assert_eq!(Record::of(&admitted).unwrap().share.unwrap().spec, share.spec);
    let node: GpuNode = serde_json::from_value(recorded("gpunode")).unwrap();
    let used = node.status.unwrap().gpus.into_iter().find(|gpu| !gpu.tenants.is_empty()).unwrap();
    assert_eq!(Vec::from_iter(pod::planned_gpus(&admitted)), [used.uuid]);
}
