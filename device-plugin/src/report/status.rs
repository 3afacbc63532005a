//! Builds the GpuNode's status from the plugin's state.

use std::collections::BTreeSet;

use gpushare_api::{
    condition::{READY, Verdict},
    node::{Attachment, Gpu, GpuNodeStatus, Health, KILL_PROTECTION, MAX_CONTEXTS, Mode, Summary, Tenant},
};
use k8s_openapi::jiff::Timestamp;

use crate::{
    allocation::compute_limit::{InForce, in_force},
    gpu::mps::CROWDED,
    state::{GpuState, Holding, State},
};

const ROUNDING_MIB: u64 = 32;

pub fn readiness(state: &State) -> Verdict {
    let working = state.gpus.values().filter(|gpu| gpu.health == Health::Healthy).count();
    if state.stopping {
        Verdict::no("Stopping", "The device plugin is stopping or being replaced. Running pods are not affected.")
    } else if let Some(rival) = &state.rival {
        let cure = "Take that plugin off this node, or remove the node's label gpushare.dev/enabled.";
        Verdict::no("OtherPlugin", format!("Another device plugin hands out this node's GPUs: {rival}. {cure}"))
    } else if let Some(Err(why)) = &state.driver {
        Verdict::no("DriverMissing", format!("Waiting for the driver: {why}."))
    } else if working == 0 && state.gpus.values().any(|gpu| gpu.message.is_some()) {
        let troubles =
            state.gpus.values().filter_map(|gpu| Some(format!("GPU {}: {}.", gpu.card.index, gpu.message.as_ref()?)));
        Verdict::no("NoHealthyGpu", troubles.collect::<Vec<_>>().join(" "))
    } else if state.surveyed && state.gpus.is_empty() {
        Verdict::no("NoHealthyGpu", "NVML cannot read any of the node's GPUs.")
    } else if working == 0 {
        Verdict::no("Starting", "The GPUs are being checked.")
    } else if !state.is_registered() {
        Verdict::no("NotRegistered", "Waiting for the kubelet.")
    } else {
        Verdict::yes("Serving", format!("{working} of {} GPUs are healthy.", state.gpus.len()))
    }
}

/// The worst of the GPUs' verdicts.
pub fn protection(state: &State) -> Option<Verdict> {
    state.gpus.values().filter_map(|gpu| gpu.protection.as_ref()).min_by_key(|verdict| verdict.holds).cloned()
}

/// The status, with only the conditions that the plugin owns. `previous` supplies what a restarted plugin cannot know.
pub fn build(state: &State, default_percent: u32, previous: &GpuNodeStatus, now: Timestamp) -> GpuNodeStatus {
    let verdicts = [(READY, Some(readiness(state))), (KILL_PROTECTION, protection(state))];
    let conditions =
        verdicts.into_iter().filter_map(|(kind, v)| Some(v?.into_condition(kind, &previous.conditions, now)));
    let gpus: Vec<_> = state.gpus.values().map(|gpu| describe(state, gpu, default_percent, previous)).collect();
    let models: BTreeSet<_> = gpus.iter().map(|gpu| gpu.model.as_str()).collect();
    let summary = Summary {
        healthy: format!("{}/{}", gpus.iter().filter(|gpu| gpu.health == Health::Healthy).count(), gpus.len()),
        free_gib: gpus.iter().map(|gpu| gpu.free_gib.to_string()).collect::<Vec<_>>().join(","),
        tenants: state.holdings().iter().map(Holding::key).collect::<BTreeSet<_>>().len() as u32,
        models: Vec::from_iter(models).join(","),
    };
    GpuNodeStatus {
        conditions: conditions.collect(),
        driver_version: state.driver.clone().and_then(Result::ok),
        fixed_mode: state.fixed_mode,
        summary: Some(summary),
        gpus,
    }
}

fn describe(state: &State, gpu: &GpuState, default_percent: u32, previous: &GpuNodeStatus) -> Gpu {
    let card = &gpu.card;
    let holdings: Vec<_> = state.holdings_on(&card.uuid).collect();
    let held: u32 = holdings.iter().map(|holding| holding.gib.unwrap_or(card.shareable_gib())).sum();
    let usage = holdings.iter().filter(|holding| holding.gib.is_some()).filter_map(|h| gpu.usage.get(&h.key()));
    Gpu {
        index: card.index,
        uuid: card.uuid.clone(),
        model: card.model.clone(),
        compute_capability: card.chip.compute_capability.map(|(major, minor)| format!("{major}.{minor}")),
        multiprocessors: card.chip.sm_count,
        memory_mib: card.memory_mib,
        shareable_gib: card.shareable_gib(),
        free_gib: card.shareable_gib().saturating_sub(held),
        health: gpu.health,
        message: gpu.message.clone(),
        mode: holdings.first().map_or(Mode::Free, |holding| holding.mode()),
        mps: gpu.mps,
        contexts: usage.map(|usage| usage.processes - usage.outside_mps).sum(),
        max_contexts: MAX_CONTEXTS,
        tenants: holdings.iter().map(|holding| tenant(holding, gpu, default_percent, previous)).collect(),
    }
}

fn as_reported<'a>(holding: &Holding, status: &'a GpuNodeStatus) -> Option<&'a Tenant> {
    let mut tenants = status.gpus.iter().filter(|gpu| gpu.uuid == holding.gpu).flat_map(|gpu| &gpu.tenants);
    tenants.find(|tenant| tenant.pod_uid == holding.pod_uid && tenant.container == holding.container)
}

/// The cap in force on a share container. `None` for a container that holds the whole GPU.
pub fn compute_limit(
    holding: &Holding,
    gpu: &GpuState,
    default_percent: u32,
    previous: &GpuNodeStatus,
) -> Option<InForce> {
    let reported = as_reported(holding, previous).and_then(|tenant| tenant.compute_limit_percent);
    Some(in_force(holding.compute_limit, reported, default_percent, holding.gib?, &gpu.card))
}

fn tenant(holding: &Holding, gpu: &GpuState, default_percent: u32, previous: &GpuNodeStatus) -> Tenant {
    let usage = gpu.usage.get(&holding.key()).copied().unwrap_or_default();
    let round = |mib: u64| (mib + ROUNDING_MIB / 2) / ROUNDING_MIB * ROUNDING_MIB;
    let limit = compute_limit(holding, gpu, default_percent, previous);
    Tenant {
        namespace: holding.namespace.clone(),
        pod: holding.pod.clone(),
        pod_uid: holding.pod_uid.clone(),
        container: holding.container.clone(),
        share: holding.share.clone(),
        limit_gib: holding.gib,
        compute_limit_percent: limit.as_ref().and_then(|limit| limit.percent),
        compute_limit_safety: limit.as_ref().map(|limit| limit.safety),
        compute_limit_message: limit.and_then(|limit| limit.message),
        used_mib: round(usage.used_mib),
        peak_mib: round(usage.peak_mib).max(as_reported(holding, previous).map_or(0, |old| old.peak_mib)),
        processes: usage.processes,
        mps: match (usage.processes, usage.outside_mps) {
            (0, _) => Attachment::Idle,
            (_, 0) if holding.gib.is_some() => Attachment::Attached,
            _ => Attachment::Outside,
        },
    }
}

/// The status without the figures that change as programs run, which are written less eagerly than the rest. Those of
/// a GPU that has few contexts left decide whether a pod fits.
pub fn outline(mut status: GpuNodeStatus) -> GpuNodeStatus {
    for gpu in &mut status.gpus {
        let taken: u32 = gpu.tenants.iter().map(|tenant| tenant.processes.max(1)).sum();
        gpu.contexts = 0;
        for tenant in &mut gpu.tenants {
            (tenant.used_mib, tenant.peak_mib, tenant.mps) = Default::default();
            tenant.processes *= u32::from(taken >= CROWDED);
        }
    }
    status
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{holding, serving},
        state::Usage,
    };

    fn with_use(used_mib: u64, outside_mps: u32) -> State {
        let mut state = serving(2, vec![holding("a", Some(4))]);
        let usage = Usage { used_mib, peak_mib: used_mib, processes: 2, outside_mps, kills: 0 };
        state.gpus.get_mut(&0).unwrap().usage.insert(holding("a", None).key(), usage);
        state
    }

    fn first(state: &State) -> GpuNodeStatus {
        build(state, 50, &GpuNodeStatus::default(), Timestamp::UNIX_EPOCH)
    }

    #[test]
    fn each_gpu_shows_its_own_tenants_and_room() {
        let status = first(&with_use(1030, 1));
        assert!(status.is_open());
        assert_eq!(status.summary.unwrap().free_gib, "11,15");
        let (gpu, tenant) = (&status.gpus[0], &status.gpus[0].tenants[0]);
        assert_eq!((gpu.mode, gpu.contexts, tenant.used_mib, tenant.mps), (Mode::Shared, 1, 1024, Attachment::Outside));
        assert_eq!(first(&serving(1, vec![holding("a", None)])).gpus[0].free_gib, 0);
    }

    #[test]
    fn small_changes_of_use_and_the_passing_of_time_change_nothing() {
        let before = first(&with_use(1030, 0));
        assert_eq!(build(&with_use(1020, 0), 50, &before, Timestamp::MAX), before);
        assert_eq!(outline(first(&with_use(3000, 0))), outline(before));
    }

    #[test]
    fn contexts_that_come_free_on_a_full_gpu_are_news() {
        let with_processes = |processes| {
            let mut status = first(&with_use(1030, 0));
            status.gpus[0].tenants[0].processes = processes;
            outline(status)
        };
        assert_ne!(with_processes(48), with_processes(47));
        assert_ne!(with_processes(48), with_processes(1));
        assert_eq!(with_processes(2), with_processes(1));
    }

    #[test]
    fn the_peak_and_the_cap_outlast_the_plugin() {
        let before = first(&with_use(2048, 0));
        let after = build(&with_use(1024, 0), 30, &before, Timestamp::MAX);
        let tenant = &after.gpus[0].tenants[0];
        assert_eq!((tenant.peak_mib, tenant.compute_limit_percent), (2048, Some(50)));
    }

    #[test]
    fn a_closed_node_says_why() {
        let reason = |change: fn(&mut State)| {
            let mut state = serving(1, vec![]);
            change(&mut state);
            let verdict = readiness(&state);
            assert!(!verdict.holds);
            verdict.reason
        };
        assert_eq!(reason(|state| state.stopping = true), "Stopping");
        assert_eq!(reason(|state| state.rival = Some("x".into())), "OtherPlugin");
        assert_eq!(reason(|state| state.driver = Some(Err("x".into()))), "DriverMissing");
        assert_eq!(reason(|state| state.streams[2] = 0), "NotRegistered");
        assert_eq!(reason(|state| state.gpus.clear()), "Starting");
        assert_eq!(reason(|state| (state.surveyed, state.gpus) = (true, [].into())), "NoHealthyGpu");
    }
}
