//! Finds the GPUs that a node should have and NVML does not show. The GpuNode is the record of what it should have, so
//! a GPU that has fallen off the bus stays `Failed` there across restarts of the plugin and reboots.

use std::collections::BTreeSet;

use gpushare_api::{
    names::REMOVED_GPUS_ANNOTATION,
    node::{Gpu, GpuNodeStatus, Health},
};
use gpushare_node::{gpu::GpuInfo, monitor::GpuStatus};

use crate::{allocation::device_ids, state::State};

pub fn find(state: &State, stored: &GpuNodeStatus) -> Vec<GpuStatus> {
    let is_stored = |uuid: &str| stored.gpus.iter().any(|gpu| gpu.uuid == uuid);
    let is_held = |uuid: &str| state.allocations_on(uuid).next().is_some();
    // A card was swapped, or a cloud has moved the node to another machine.
    let is_replaced = |old: &Gpu| state.gpus.get(&old.index).is_some_and(|new| !is_stored(&new.info.uuid));
    let known = stored.gpus.iter().filter(|old| is_held(&old.uuid) || !is_replaced(old)).cloned();

    // Another plugin's IDs for `nvidia.com/gpu`, such as GKE's `nvidia0`, name no GPU that NVML could find.
    let named = state.allocations().iter().filter(|held| held.gib.is_some() || device_ids::is_uuid(&held.gpu));
    let held: BTreeSet<_> = named.map(|allocation| &allocation.gpu).collect();
    let unknown = held.into_iter().filter(|uuid| is_held(uuid) && !is_stored(uuid) && state.gpu(uuid).is_none());
    let indexes = stored.gpus.iter().map(|gpu| gpu.index).chain(state.gpus.keys().copied());
    let unused_indexes = indexes.max().map_or(0, |last| last + 1)..;
    let unknown = unknown.zip(unused_indexes).map(|(uuid, index)| Gpu { index, uuid: uuid.clone(), ..Gpu::default() });

    let missing = known.chain(unknown.filter(|_| state.gpus_listed)).filter(|gpu| state.gpu(&gpu.uuid).is_none());
    missing.map(|gpu| status(gpu, state.gpus_listed)).collect()
}

/// Without a driver nothing is known of a GPU. The chart's `driver.root` may only be mistyped, and calling every GPU
/// `Failed` would get working pods evicted.
fn status(old: Gpu, has_driver: bool) -> GpuStatus {
    let (health, message) = if has_driver || old.health == Health::Failed {
        let cure = format!("if it is gone for good, annotate the node with {REMOVED_GPUS_ANNOTATION}={}", old.uuid);
        (Health::Failed, format!("NVML cannot find it; {cure}"))
    } else {
        (Health::Starting, "it cannot be checked without the driver".into())
    };
    let (chip, Gpu { index, uuid, model, memory_mib, .. }) = (old.chip(), old);
    let info = GpuInfo { index, uuid, model, chip, memory_mib, ..GpuInfo::default() };
    GpuStatus { info, health, message: Some(message), ..GpuStatus::default() }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::Timestamp;

    use super::*;
    use crate::{
        fixtures::{allocation, serving},
        report::status::build,
        state::ContainerAllocation,
    };

    /// What a plugin in this state writes over `stored`.
    fn written(mut state: State, stored: &GpuNodeStatus) -> GpuNodeStatus {
        state.gpus_listed = state.driver.as_ref().is_some_and(Result::is_ok);
        state.missing_gpus = find(&state, stored);
        build(&state, 50, stored, Timestamp::UNIX_EPOCH)
    }

    fn healthy(count: u32) -> GpuNodeStatus {
        written(serving(count, vec![]), &GpuNodeStatus::default())
    }

    fn health(status: &GpuNodeStatus) -> Vec<Health> {
        status.gpus.iter().map(|gpu| gpu.health).collect()
    }

    #[test]
    fn a_vanished_gpu_stays_failed_across_restarts_until_it_is_back() {
        let first = written(serving(1, vec![]), &healthy(2));
        assert_eq!(health(&first), [Health::Healthy, Health::Failed]);
        assert_eq!(first.conditions[0].message, "1 of 2 GPUs are healthy.");
        assert_eq!(written(serving(1, vec![]), &first), first);
        assert_eq!(written(serving(2, vec![]), &first), healthy(2));
    }

    #[test]
    fn a_gpu_that_moved_up_does_not_replace_the_vanished_one_but_a_new_one_does() {
        let with_first = |uuid: &str| {
            let mut state = serving(1, vec![]);
            state.gpus.get_mut(&0).unwrap().info.uuid = uuid.into();
            Vec::from_iter(written(state, &healthy(2)).gpus.into_iter().map(|gpu| gpu.uuid))
        };
        assert_eq!(with_first("GPU-1"), ["GPU-1", "GPU-0"]);
        assert_eq!(with_first("GPU-new"), ["GPU-new", "GPU-1"]);
    }

    #[test]
    fn a_removed_gpu_is_dropped_once_no_pod_holds_it() {
        let removed = |count, allocations| State { removed_gpus: vec!["GPU-0".into()], ..serving(count, allocations) };
        assert_eq!(health(&written(removed(0, vec![]), &healthy(1))), []);
        assert_eq!(health(&written(removed(0, vec![allocation("a", Some(2))]), &healthy(1))), [Health::Failed]);
        assert_eq!(health(&written(removed(1, vec![]), &healthy(1))), [Health::Healthy]);
    }

    #[test]
    fn a_gpu_that_only_the_kubelet_remembers_is_listed_with_its_pod() {
        let status = written(serving(0, vec![allocation("a", Some(2))]), &GpuNodeStatus::default());
        assert_eq!((health(&status), &*status.gpus[0].tenants[0].pod), (vec![Health::Failed], "a"));
    }

    #[test]
    fn another_plugins_device_id_is_not_taken_for_a_vanished_gpu() {
        let listed = |id: &str| {
            let held = ContainerAllocation { gpu: id.into(), ..allocation("a", None) };
            health(&written(serving(0, vec![held]), &GpuNodeStatus::default()))
        };
        let uuid = "GPU-5fd4d3b1-2b7c-4d1e-9c55-0a1b2c3d4e5f";
        assert_eq!(listed(uuid), [Health::Failed]);
        for id in ["nvidia0", &uuid.replace("GPU", "MIG"), &format!("{uuid}-0")] {
            assert_eq!(listed(id), [], "{id}");
        }
    }

    #[test]
    fn a_missing_driver_fails_no_gpu_and_forgets_no_failure() {
        let no_driver = State { driver: Some(Err("not found".into())), ..serving(0, vec![]) };
        let one_failed = written(serving(1, vec![]), &healthy(2));
        assert_eq!(health(&written(no_driver, &one_failed)), [Health::Starting, Health::Failed]);
    }
}
