//! Device IDs. They name the GPU by UUID and never change, so the plugin needs no record beside the kubelet's.

use std::collections::BTreeMap;

/// The ID of a GPU's `n`th GiB. A whole GPU's ID is its UUID.
pub fn unit(gpu: &str, n: u32) -> String {
    format!("{gpu}::{n}")
}

pub fn gpu_of(id: &str) -> &str {
    id.split_once("::").map_or(id, |(gpu, _)| gpu)
}

/// Whether this has the form of a GPU's UUID: `GPU-` and 36 characters.
pub fn is_uuid(text: &str) -> bool {
    text.strip_prefix("GPU-").is_some_and(|rest| rest.len() == 36)
}

/// The number of a share container's pipe directory: the lowest of its units, which no other container holds.
pub fn pipe_dir(ids: &[String]) -> u32 {
    ids.iter().filter_map(|id| id.split_once("::")?.1.parse().ok()).min().unwrap_or(0)
}

/// How many of the IDs lie on each GPU.
pub fn count_by_gpu(ids: &[String]) -> BTreeMap<&str, u32> {
    let mut counts = BTreeMap::new();
    for id in ids {
        *counts.entry(gpu_of(id)).or_default() += 1;
    }
    counts
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_id_gives_its_gpu_back_and_fits_the_kubelets_limit(gpu in "GPU-[0-9a-f-]{36}", n in 0u32..16384) {
            let id = unit(&gpu, n);
            prop_assert_eq!((gpu_of(&id), gpu_of(&gpu)), (gpu.as_str(), gpu.as_str()));
            prop_assert!(id.len() <= 63);
        }
    }
}
