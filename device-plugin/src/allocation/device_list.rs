//! The plugin's three resources, and the devices that it lists for each.
//!
//! - `gpushare.dev/memory-gib` has one device for each GiB that a GPU can share.
//! - `gpushare.dev/gpu`, which the chart can rename, has one device for each GPU.
//! - `gpushare.dev/sidecar` stands for no hardware. Requesting it mounts the plugin's socket into a sidecar.

use gpushare_api::{
    names::{MEMORY_RESOURCE, SIDECAR_RESOURCE},
    node::{Health, Mode},
};

use super::device_ids;
use crate::{config::Config, state::State};

/// More than the pods that a kubelet runs.
const SIDECAR_DEVICES: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    Memory,
    Whole,
    Sidecar,
}

impl Resource {
    pub const ALL: [Self; 3] = [Self::Memory, Self::Whole, Self::Sidecar];

    pub fn name(self, config: &Config) -> &str {
        match self {
            Self::Memory => MEMORY_RESOURCE,
            Self::Whole => &config.whole_resource,
            Self::Sidecar => SIDECAR_RESOURCE,
        }
    }

    /// How a GPU is held through this resource.
    pub fn mode(self) -> Option<Mode> {
        match self {
            Self::Memory => Some(Mode::Shared),
            Self::Whole => Some(Mode::Whole),
            Self::Sidecar => None,
        }
    }
}

/// Each device's ID, and whether it is healthy.
///
/// A restarting kubelet fails the pods whose IDs are missing or unhealthy. So IDs that are held stay as they are
/// through anything short of a hardware failure, and a GPU is listed under both resources however it is held now.
pub fn devices(state: &State, resource: Resource) -> Vec<(String, bool)> {
    let Some(mode) = resource.mode() else {
        return (0..SIDECAR_DEVICES).map(|n| (format!("sidecar-{n}"), true)).collect();
    };
    let mut devices = Vec::new();
    for gpu in state.gpus.values() {
        let uuid = &gpu.info.uuid;
        let held = state.allocations_on(uuid).any(|allocation| allocation.mode() == mode);
        let wanted = state.other_plugin.is_none()
            && state.injection_problem.is_none()
            && state.only_mode().is_none_or(|fixed| fixed == mode);
        if held || wanted {
            // The kubelet counts each resource by itself, and would hand out the GPU again under its new name.
            let is_taken = mode == Mode::Whole && state.allocations_on(uuid).any(|held| held.former_resource.is_some());
            let healthy = gpu.health != Health::Failed && (gpu.has_passed_check || held) && !is_taken;
            match mode {
                Mode::Shared => {
                    devices.extend((0..gpu.info.shareable_gib()).map(|n| (device_ids::unit(uuid, n), healthy)))
                }
                _ => devices.push((uuid.clone(), healthy)),
            }
        }
    }
    devices
}

/// The NUMA node that a device may report. The kubelet's Topology Manager then overrides the planned GPU, so only a whole
/// GPU has one, and only on a node that is labelled to have no shares.
pub fn numa_node(state: &State, resource: Resource, id: &str) -> Option<u32> {
    (resource == Resource::Whole && state.fixed_mode == Some(Mode::Whole)).then(|| state.gpu(id)?.info.numa_node)?
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{allocation, serving};

    /// The listed and the healthy devices: of memory, then of whole GPUs.
    fn counts(state: &State) -> [(usize, usize); 2] {
        [Resource::Memory, Resource::Whole].map(|resource| {
            let devices = devices(state, resource);
            (devices.len(), devices.iter().filter(|(_, healthy)| *healthy).count())
        })
    }

    #[test]
    fn only_hardware_failure_makes_a_checked_gpus_ids_unhealthy() {
        let mut state = serving(2, vec![]);
        state.gpus.get_mut(&0).unwrap().health = Health::Faulted;
        assert_eq!(counts(&state), [(30, 30), (2, 2)]);
        state.gpus.get_mut(&0).unwrap().health = Health::Failed;
        assert_eq!(counts(&state), [(30, 15), (2, 1)]);
    }

    #[test]
    fn only_a_whole_gpu_on_a_node_without_shares_has_a_numa_node() {
        let mut state = serving(1, vec![]);
        state.gpus.get_mut(&0).unwrap().info.numa_node = Some(1);
        assert_eq!(numa_node(&state, Resource::Whole, "GPU-0"), None);
        state.fixed_mode = Some(Mode::Whole);
        assert_eq!(Resource::ALL.map(|resource| numa_node(&state, resource, "GPU-0")), [None, Some(1), None]);
    }

    #[test]
    fn an_unchecked_gpu_is_healthy_only_for_those_who_hold_it() {
        let mut state = serving(2, vec![allocation("a", Some(4))]);
        state.gpus.values_mut().for_each(|gpu| gpu.has_passed_check = false);
        assert_eq!(counts(&state), [(30, 15), (2, 0)]);
    }

    #[test]
    fn a_gpu_that_is_held_under_a_former_name_is_not_offered_under_the_new_one() {
        let mut held = allocation("a", None);
        held.former_resource = Some("nvidia.com/gpu".into());
        let mut state = serving(2, vec![held]);
        assert_eq!(counts(&state)[1], (2, 1));
        state.other_plugin = Some("another".into());
        assert_eq!(counts(&state), [(0, 0); 2], "it is the other plugin's pod");
    }

    #[test]
    fn a_fixed_mode_or_another_plugin_withdraws_all_but_what_is_held() {
        let mut state = serving(2, vec![allocation("a", Some(4))]);
        state.fixed_mode = Some(Mode::Whole);
        assert_eq!(counts(&state), [(15, 15), (2, 2)]);
        state.other_plugin = Some("another".into());
        assert_eq!(counts(&state), [(15, 15), (0, 0)]);
    }
}
