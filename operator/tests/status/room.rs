//! The room that a share's status shows, and why it has none.

use gpushare_api::share_status::RoomLimit;

use super::*;

fn room(fixture: &mut Fixture) -> (u32, u32) {
    fixture.writes_after(60);
    (fixture.status.largest_free_gib.unwrap(), fixture.status.room_for_pods.unwrap())
}

fn kept(namespace: &str, share: Option<&str>, by: &str) -> Value {
    json!({"namespace": namespace, "share": share, "by": by})
}

#[test]
fn a_gpu_counts_as_room_only_for_the_shares_that_could_use_it() {
    let (own, sibling, stranger) = (tenant("ns", "s"), tenant("ns", "t"), tenant("other", "s"));
    // With the isolation None, PerNamespace and PerShare.
    for (mut gpu, usable) in [
        (json!({}), [true, true, true]),
        (json!({"tenants": [own]}), [true, true, true]),
        (json!({"tenants": [own, sibling]}), [true, true, false]),
        (json!({"tenants": [own, stranger]}), [true, false, false]),
        (json!({"tenants": [stranger]}), [true, false, false]),
        (json!({"keptFor": kept("ns", None, "Reservation")}), [true, true, true]),
        (json!({"keptFor": kept("ns", None, "Reservation"), "tenants": [stranger]}), [true, false, false]),
        (json!({"keptFor": kept("ns", None, "Isolation"), "tenants": [sibling]}), [true, true, false]),
        (json!({"keptFor": kept("ns", Some("s"), "Isolation"), "tenants": [own]}), [true, true, true]),
        (json!({"keptFor": kept("ns", Some("t"), "Isolation"), "tenants": [sibling]}), [false; 3]),
        (json!({"keptFor": kept("other", Some("s"), "Isolation"), "tenants": [stranger]}), [false; 3]),
        (json!({"keptFor": kept("other", None, "Reservation")}), [false; 3]),
        (json!({"cordoned": true}), [false; 3]),
        (json!({"health": "Failed"}), [false; 3]),
        (json!({"mode": "Whole"}), [false; 3]),
        (json!({"contexts": 48}), [false; 3]),
    ] {
        gpu["freeGib"] = 9.into();
        for (isolation, usable) in ["None", "PerNamespace", "PerShare"].into_iter().zip(usable) {
            let mut fixture = Fixture::new();
            fixture.edit(json!({"isolation": isolation}));
            fixture.gpus(std::slice::from_ref(&gpu));
            assert_eq!(room(&mut fixture), if usable { (9, 2) } else { (0, 0) }, "{isolation} on {gpu}");
        }
    }
}

#[test]
fn the_quota_and_the_limit_of_isolated_gpus_lower_the_room() {
    let mut fixture = Fixture::new();
    let isolated = json!({"freeGib": 4, "keptFor": kept("ns", Some("s"), "Isolation"), "tenants": [tenant("ns", "s")]});
    fixture.gpus(&[isolated, json!({"freeGib": 8}), json!({"freeGib": 15})]);
    fixture.edit(json!({"isolation": "PerShare"}));
    for (hard, gpus, expected, limit) in [
        (99, "3", (15, 6), RoomLimit::Gpus),
        (99, "2", (15, 4), RoomLimit::IsolatedGpus),
        (99, "many", (4, 1), RoomLimit::IsolatedGpus),
        (13, "2", (15, 2), RoomLimit::Quota),
    ] {
        fixture.quota(4, hard, json!({"gpushare.dev/max-isolated-gpus": gpus}));
        assert_eq!((room(&mut fixture), fixture.status.room_limited_by), (expected, Some(limit)));
    }
    assert_eq!(json!(fixture.status)["quota"], json!({"name": "gpus", "usedGib": 4, "hardGib": 13}));
    assert_eq!(json!(fixture.status)["isolatedGpus"], json!({"used": 1, "hard": 2}));
}

#[test]
fn same_gpu_has_the_room_of_one_gpu() {
    let mut fixture = Fixture::new();
    fixture.edit(json!({"placement": "SameGpu"}));
    fixture.gpus(&[json!({"freeGib": 15}), json!({"freeGib": 5, "tenants": [tenant("ns", "s")]})]);
    assert_eq!(room(&mut fixture), (15, 3));
    fixture.pod("a", json!({}));
    assert_eq!(room(&mut fixture), (5, 1));
}

#[test]
fn a_share_that_no_gpu_may_serve_names_what_rules_them_out() {
    let mut fixture = Fixture::new();
    let large = |mut changes: Value| {
        json_patch::merge(&mut changes, &json!({"model": "NVIDIA H100", "shareableGib": 79}));
        [json!({}), changes]
    };
    fixture.edit(json!({"memory": "40Gi", "gpuModels": ["A10"]}));
    fixture.gpus(&large(json!({})));
    fixture.assert_ready_says("TooLarge", r#"add "NVIDIA H100" to gpuModels, or lower memory to 15Gi"#);
    fixture.edit(json!({"gpuModels": null}));
    fixture.gpus(&large(json!({"cordoned": true})));
    fixture.assert_ready_says("GpusCordoned", "every GPU with 40 GiB or more is cordoned");
    fixture.gpus(&large(json!({"keptFor": kept("other", None, "Reservation")})));
    fixture.assert_ready_says("GpusReserved", "reserved for another namespace");
    fixture.gpus(&large(json!({"keptFor": kept("ns", None, "Reservation")})));
    assert_eq!(fixture.reason(), "NoPods");
}

#[test]
fn a_pods_start_rewrites_no_other_share_while_there_is_much_room_and_two_a_second_otherwise() {
    let mut fixture = Fixture::new();
    let store = |index: &mut ShareIndex, key: &Key, status: &GpuShareStatus| {
        let share = json!({"metadata": {}, "spec": {"memory": "4Gi"}, "status": status});
        index.set_share(key, Some(from_value(share).unwrap()));
    };
    fixture.index.set_share(&Key::new("ns", "s"), None);
    for number in 0..100 {
        store(&mut fixture.index, &Key::new(format!("team-{number}"), "s"), &GpuShareStatus::default());
    }
    let mut writes = |free: &[u32], second| {
        fixture.gpus(&Vec::from_iter(free.iter().map(|gib| json!({"freeGib": gib}))));
        let (index, now) = (&mut fixture.index, Timestamp::from_second(second).unwrap());
        let dirty = index.take_dirty();
        dirty.iter().filter_map(|key| index.next_update(key, now).map(|new| store(index, key, &new.status))).count()
    };
    assert_eq!(writes(&[15, 15, 15, 15], 0), 100);
    assert_eq!(writes(&[15, 15, 15, 11], 100), 0);
    let batches = Vec::from_iter((200..260).map(|second| writes(&[15, 11], second)));
    assert_eq!((batches.iter().max(), batches.iter().sum()), (Some(&2), 100));
}
