//! Carries out a fault's [`Diagnosis`]: kills what can no longer compute, so that it is restarted and so that the MPS
//! server can leave `FAULT`, which it does only when its last client has exited.

use std::collections::BTreeSet;

use tracing::info;

use super::{fault::Diagnosis, killer::Killer, usage::Container};
use crate::process::ProcessTable;

/// A broken process of an allocated workload is killed with its whole container, because the container's main process
/// might outlive it and never be restarted. Any other client of the server is killed alone.
pub fn kill_broken<'a>(
    diagnoses: impl Iterator<Item = &'a Diagnosis> + Clone,
    containers: &[Container],
    table: &dyn ProcessTable,
    killer: &mut Killer,
) {
    let is_allocated = |workload: &str| containers.iter().any(|container| container.allocation.id.workload == workload);
    let mut owners: BTreeSet<_> = diagnoses.clone().flat_map(|found| found.containers_to_kill.clone()).collect();
    for process in diagnoses.flat_map(|found| &found.pids_to_kill).filter_map(|pid| table.open(*pid).ok()) {
        match process.owner().filter(|owner| is_allocated(&owner.workload)) {
            Some(owner) => owners.extend([owner]),
            None => killer.kill(process),
        }
    }
    for owner in &owners {
        info!(workload = owner.workload, "killing a container that has lost MPS");
    }
    killer.kill_containers(&owners);
}
