//! Builds the GpuNode's status from the plugin's state.

use std::collections::BTreeSet;

use gpushare_api::{
    condition::{READY, Verdict},
    gpu::{NEARLY_ALL_CONTEXTS, RECENT_FAULT_SECONDS},
    node::{
        Attachment, Gpu, GpuNodeStatus, Health, KILL_PROTECTION, MAX_CONTEXTS, Mode, Quarantine, SHARING, Summary,
        Tenant,
    },
    reason::{KillProtectionReason, NodeReadyReason},
};
use gpushare_node::monitor::{GpuStatus, KillProtection};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};

use crate::{
    access::Access,
    allocation::compute_limit::{EffectiveLimit, effective},
    state::{ContainerAllocation, State},
};

const ROUNDING_MIB: u64 = 32;
const ROUNDING_PERCENT: u32 = 5;
const MIN_CHANGE_PERCENT: u32 = 10;

/// The condition `Ready`.
pub fn readiness(state: &State) -> Verdict {
    let working = state.gpus.values().filter(|gpu| gpu.health == Health::Healthy).count();
    if state.stopping {
        Verdict::no(
            NodeReadyReason::Stopping,
            "The device plugin is stopping or being replaced. Running pods are not affected.",
        )
    } else if let Some(other_plugin) = &state.other_plugin {
        let cure = "Take that plugin off this node, or remove the node's label gpushare.dev/enabled.";
        Verdict::no(
            NodeReadyReason::OtherPlugin,
            format!("Another device plugin hands out this node's GPUs: {other_plugin}. {cure}"),
        )
    } else if let Some(Err(why)) = &state.driver {
        Verdict::no(NodeReadyReason::DriverMissing, format!("Waiting for the driver: {why}."))
    } else if let Some(why) = &state.injection_problem {
        Verdict::no(NodeReadyReason::CannotInjectDriver, format!("No container could get a GPU: {why}."))
    } else if working == 0 && state.gpus.values().any(|gpu| gpu.message.is_some()) {
        let problems =
            state.gpus.values().filter_map(|gpu| Some(format!("GPU {}: {}.", gpu.info.index, gpu.message.as_ref()?)));
        Verdict::no(NodeReadyReason::NoHealthyGpu, problems.collect::<Vec<_>>().join(" "))
    } else if state.gpus_listed && state.gpus.is_empty() {
        Verdict::no(NodeReadyReason::NoHealthyGpu, "NVML cannot read any of the node's GPUs.")
    } else if working == 0 {
        Verdict::no(NodeReadyReason::Starting, "The GPUs are being checked.")
    } else if !state.is_registered() {
        Verdict::no(NodeReadyReason::NotRegistered, "Waiting for the kubelet.")
    } else {
        Verdict::yes(
            NodeReadyReason::Serving,
            format!("{working} of {} GPUs are healthy.", state.reported_gpus().len()),
        )
    }
}

/// The condition `KillProtection`, which is true only if it is true of every GPU.
pub fn protection(state: &State) -> Option<Verdict> {
    let verdicts = state
        .gpus
        .values()
        .filter(|gpu| !gpu.info.whole_only)
        .filter_map(|gpu| gpu.kill_protection.as_ref())
        .map(|found| match found {
            KillProtection::Holding { seconds } => Verdict::yes(
                KillProtectionReason::Holding,
                format!("A dead client's GPU descriptors are held for {seconds} s."),
            ),
            KillProtection::TurnedOff => {
                Verdict::no(KillProtectionReason::TurnedOff, "The chart's keeper.holdSeconds is 0.")
            }
            KillProtection::NoKeeper(why) => Verdict::no(KillProtectionReason::NoKeeper, why),
            KillProtection::CannotCopyDescriptors(why) => Verdict::no(KillProtectionReason::CannotCopyDescriptors, why),
            KillProtection::ClientNotHeld => Verdict::no(
                KillProtectionReason::ClientNotHeld,
                "The keeper has not copied the GPU descriptors of a running client. A keeper of release 0.1 finds \
                 clients only in MPS's log, whose lines may differ with this driver.",
            ),
        });
    verdicts.min_by_key(|verdict| verdict.holds)
}

/// The status, with only the conditions that the plugin owns. `previous` supplies what a restarted plugin cannot know.
pub fn build(state: &State, default_percent: u32, previous: &GpuNodeStatus, now: Timestamp) -> GpuNodeStatus {
    let verdicts = [
        (READY, Some(readiness(state))),
        (KILL_PROTECTION, protection(state)),
        (SHARING, super::sharing::verdict(state)),
    ];
    let conditions =
        verdicts.into_iter().filter_map(|(kind, v)| Some(v?.into_condition(kind, &previous.conditions, now)));
    let gpus: Vec<_> =
        state.reported_gpus().into_iter().map(|gpu| describe(state, gpu, default_percent, previous, now)).collect();
    let models: BTreeSet<_> = gpus.iter().map(|gpu| gpu.model.as_str()).collect();
    let summary = Summary {
        healthy: format!("{}/{}", gpus.iter().filter(|gpu| gpu.health == Health::Healthy).count(), gpus.len()),
        free_gib: gpus.iter().map(|gpu| gpu.free_gib.to_string()).collect::<Vec<_>>().join(","),
        tenants: BTreeSet::from_iter(gpus.iter().flat_map(|gpu| &gpu.tenants).map(|t| (&t.pod_uid, &t.container))).len()
            as u32,
        models: Vec::from_iter(models).join(","),
        kept: gpus.iter().filter_map(kept).collect::<Vec<_>>().join(","),
    };
    GpuNodeStatus {
        conditions: conditions.collect(),
        driver_version: state.driver.clone().and_then(Result::ok),
        injection: state.injection.as_ref().map(|plan| plan.method.name().into()),
        fixed_mode: state.only_mode(),
        slow_usage: None,
        summary: Some(summary),
        gpus,
    }
}

fn kept(gpu: &Gpu) -> Option<String> {
    let keeper = if gpu.cordoned { "cordoned" } else { &gpu.kept_for.as_ref()?.namespace };
    Some(format!("{}={keeper}", gpu.index))
}

/// The number of faults in the last hour, and the latest. Until this plugin has seen one, the last plugin's stand.
fn faults(gpu: &GpuStatus, old: Option<&Gpu>, now: Timestamp) -> (u32, Option<Time>) {
    if let Some(at) = gpu.last_fault.and_then(|at| Timestamp::try_from(at).ok()) {
        return (gpu.recent_faults, Timestamp::from_second(at.as_second()).ok().map(Time));
    }
    let Some(old) = old else { return (0, None) };
    let is_recent = |at: &Time| now.as_second() - at.0.as_second() < RECENT_FAULT_SECONDS.cast_signed();
    (
        if old.last_fault_time.as_ref().is_some_and(is_recent) { old.recent_faults } else { 0 },
        old.last_fault_time.clone(),
    )
}

fn describe(state: &State, gpu: &GpuStatus, default_percent: u32, previous: &GpuNodeStatus, now: Timestamp) -> Gpu {
    let old = previous.gpus.iter().find(|old| old.uuid == gpu.info.uuid);
    let (info, (recent_faults, last_fault_time)) = (&gpu.info, faults(gpu, old, now));
    let (standby, allocations): (Vec<_>, Vec<_>) = state.allocations_on(&info.uuid).partition(|held| held.standby);
    let access = Access::of(state, info);
    let tenant = |allocation: &&ContainerAllocation| {
        let tenant = tenant(allocation, gpu, default_percent, previous);
        // The share must be large enough for each of the containers that take turns at it.
        let others = standby.iter().filter(|other| allocation.has_same_share(other));
        let peak_mib = others.map(|other| peak_mib(other, gpu, previous)).fold(tenant.peak_mib, u64::max);
        Tenant { peak_mib, blocked: access.blocked.get(allocation.pod_uid.as_str()).cloned(), ..tenant }
    };
    let held: u32 = allocations.iter().map(|allocation| allocation.gib.unwrap_or(info.shareable_gib())).sum();
    let usage = allocations.iter().filter(|allocation| allocation.gib.is_some()).filter_map(|h| gpu.usage.get(&h.id()));
    let external_gib = info.gib_lost_to(gpu.external_mib);
    let utilization = old.and_then(|old| old.utilization_percent);
    Gpu {
        index: info.index,
        uuid: info.uuid.clone(),
        model: info.model.clone(),
        compute_capability: info.chip.compute_capability.map(|(major, minor)| format!("{major}.{minor}")),
        multiprocessors: info.chip.sm_count,
        memory_mib: info.memory_mib,
        shareable_gib: info.shareable_gib(),
        free_gib: info.shareable_gib().saturating_sub(held + external_gib),
        external_mib: gpu.external_mib,
        external_gib,
        recent_faults,
        last_fault_time,
        faults_repeat: gpu.quarantine.is_searching,
        quarantined_templates: gpu.quarantine.templates.iter().cloned().collect(),
        health: gpu.health,
        message: gpu.message.clone(),
        mode: allocations.first().map_or(Mode::Free, |allocation| allocation.mode()),
        mps: gpu.mps,
        contexts: usage.map(|usage| usage.processes - usage.outside_mps).sum(),
        max_contexts: MAX_CONTEXTS,
        utilization_percent: gpu.utilization_percent.map(|percent| steady_percent(percent, utilization)),
        cordoned: access.settings.is_closed(),
        kept_for: access.kept_for(),
        nvlink_peers: info.nvlink_peers.clone(),
        tenants: allocations.iter().map(tenant).collect(),
    }
}

fn as_reported<'a>(allocation: &ContainerAllocation, status: &'a GpuNodeStatus) -> Option<&'a Tenant> {
    let mut tenants = status.gpus.iter().filter(|gpu| gpu.uuid == allocation.gpu).flat_map(|gpu| &gpu.tenants);
    tenants.find(|tenant| tenant.pod_uid == allocation.pod_uid && tenant.container == allocation.container)
}

/// The cap in force on a share container. `None` for a container that holds the whole GPU.
pub fn compute_limit(
    allocation: &ContainerAllocation,
    gpu: &GpuStatus,
    default_percent: u32,
    previous: &GpuNodeStatus,
) -> Option<EffectiveLimit> {
    let reported = as_reported(allocation, previous).and_then(|tenant| tenant.compute_limit_percent);
    let plain = effective(allocation.compute_limit, reported, default_percent, allocation.gib?, &gpu.info);
    let can_burst = gpu.usage.get(&allocation.id()).is_none_or(|usage| !usage.cannot_burst);
    Some(if allocation.burst { plain.with_burst(allocation.compute_limit, can_burst) } else { plain })
}

fn round(mib: u64) -> u64 {
    (mib + ROUNDING_MIB / 2) / ROUNDING_MIB * ROUNDING_MIB
}

/// A sampled figure never stands still. So that steady work causes no writes, the reported one stays until the work starts,
/// stops or changes much.
fn steady_percent(percent: u32, reported: Option<u32>) -> u32 {
    let stays = |old: &u32| *old > 0 && percent > 0 && old.abs_diff(percent) < MIN_CHANGE_PERCENT;
    reported.filter(stays).unwrap_or((percent + ROUNDING_PERCENT / 2) / ROUNDING_PERCENT * ROUNDING_PERCENT)
}

fn peak_mib(allocation: &ContainerAllocation, gpu: &GpuStatus, previous: &GpuNodeStatus) -> u64 {
    let seen = gpu.usage.get(&allocation.id()).map_or(0, |usage| round(usage.peak_mib));
    seen.max(as_reported(allocation, previous).map_or(0, |old| old.peak_mib))
}

fn tenant(allocation: &ContainerAllocation, gpu: &GpuStatus, default_percent: u32, previous: &GpuNodeStatus) -> Tenant {
    let usage = gpu.usage.get(&allocation.id()).copied().unwrap_or_default();
    let limit = compute_limit(allocation, gpu, default_percent, previous).filter(|_| !allocation.settings_unknown);
    Tenant {
        namespace: allocation.namespace.clone(),
        pod: allocation.pod.clone(),
        pod_uid: allocation.pod_uid.clone(),
        container: allocation.container.clone(),
        share: allocation.share.clone(),
        limit_gib: allocation.gib,
        former_resource: allocation.former_resource.clone(),
        compute_limit_percent: limit.as_ref().and_then(|limit| limit.percent),
        compute_burst: limit.as_ref().is_some_and(|limit| limit.bursts),
        compute_limit_safety: limit.as_ref().map(|limit| limit.safety),
        compute_limit_message: limit.and_then(|limit| limit.message),
        used_mib: round(usage.used_mib),
        peak_mib: peak_mib(allocation, gpu, previous),
        busy_percent: usage
            .busy_percent
            .map(|percent| steady_percent(percent, as_reported(allocation, previous).and_then(|old| old.busy_percent))),
        processes: usage.processes,
        blocked: None,
        mps: match (usage.processes, usage.outside_mps) {
            (0, _) => Attachment::Idle,
            (_, 0) if allocation.gib.is_some() => Attachment::Attached,
            _ => Attachment::Outside,
        },
        quarantine: match (
            gpu.quarantine.causes.contains(&allocation.id()),
            gpu.quarantine.apart.contains(&allocation.id()),
        ) {
            (true, _) => Some(Quarantine::Quarantined),
            (false, is_apart) => is_apart.then_some(Quarantine::Suspect),
        },
    }
}

/// The status without the usage figures, whose changes are written less often than the rest. Process counts stay on a
/// GPU that has few contexts left, because there they decide whether a pod fits. So does a share's bypassing MPS.
pub fn without_usage(mut status: GpuNodeStatus) -> GpuNodeStatus {
    status.slow_usage = None;
    for gpu in &mut status.gpus {
        let taken: u32 = gpu.tenants.iter().map(|tenant| tenant.processes.max(1)).sum();
        (gpu.contexts, gpu.external_mib, gpu.utilization_percent) = (0, 0, None);
        for tenant in &mut gpu.tenants {
            (tenant.used_mib, tenant.peak_mib, tenant.busy_percent) = (0, 0, None);
            if tenant.mps != Attachment::Outside || tenant.limit_gib.is_none() {
                tenant.mps = Attachment::Idle;
            }
            tenant.processes *= u32::from(taken >= NEARLY_ALL_CONTEXTS);
        }
    }
    status
}

#[cfg(test)]
mod tests {
    use gpushare_node::monitor::ContainerUsage;

    use super::*;
    use crate::fixtures::{allocation, serving};

    fn with_use(used_mib: u64, outside_mps: u32) -> State {
        let mut state = serving(2, vec![allocation("a", Some(4))]);
        let usage = ContainerUsage { used_mib, peak_mib: used_mib, processes: 2, outside_mps, ..Default::default() };
        state.gpus.get_mut(&0).unwrap().usage.insert(allocation("a", None).id(), usage);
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
        assert_eq!(first(&serving(1, vec![allocation("a", None)])).gpus[0].free_gib, 0);
    }

    #[test]
    fn a_percentage_changes_only_when_work_starts_stops_or_changes_by_ten_points() {
        let reported = [0, 2, 3, 1, 14, 15, 48, 41, 59, 40, 8, 0].into_iter().scan(None, |old, percent| {
            *old = Some(steady_percent(percent, *old));
            *old
        });
        assert_eq!(Vec::from_iter(reported), [0, 0, 5, 5, 5, 15, 50, 50, 50, 40, 10, 0]);
    }

    #[test]
    fn small_changes_of_use_and_the_passing_of_time_change_nothing() {
        let before = first(&with_use(1030, 0));
        assert_eq!(build(&with_use(1020, 0), 50, &before, Timestamp::MAX), before);
        assert_eq!(without_usage(first(&with_use(3000, 0))), without_usage(before.clone()));
        assert_ne!(without_usage(first(&with_use(1030, 1))), without_usage(before));
    }

    #[test]
    fn contexts_that_come_free_on_a_full_gpu_are_written_at_once() {
        let with_processes = |processes| {
            let mut status = first(&with_use(1030, 0));
            status.gpus[0].tenants[0].processes = processes;
            without_usage(status)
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
    fn recent_faults_outlast_the_plugin_for_their_hour() {
        let mut faulted = serving(1, vec![]);
        let gpu = faulted.gpus.get_mut(&0).unwrap();
        (gpu.recent_faults, gpu.last_fault) = (2, Some(std::time::UNIX_EPOCH));
        for (second, count) in [(3599, 2), (3600, 0)] {
            let after = build(&serving(1, vec![]), 50, &first(&faulted), Timestamp::from_second(second).unwrap());
            let gpu = &after.gpus[0];
            assert_eq!((gpu.recent_faults, &gpu.last_fault_time), (count, &Some(Time(Timestamp::UNIX_EPOCH))));
        }
    }

    #[test]
    fn a_node_that_is_not_ready_says_why() {
        let reason = |change: fn(&mut State)| {
            let mut state = serving(1, vec![]);
            change(&mut state);
            let verdict = readiness(&state);
            assert!(!verdict.holds);
            verdict.reason
        };
        assert_eq!(reason(|state| state.stopping = true), "Stopping");
        assert_eq!(reason(|state| state.other_plugin = Some("x".into())), "OtherPlugin");
        assert_eq!(reason(|state| state.driver = Some(Err("x".into()))), "DriverMissing");
        assert_eq!(reason(|state| state.injection_problem = Some("x".into())), "CannotInjectDriver");
        assert_eq!(reason(|state| state.open_streams[2] = 0), "NotRegistered");
        assert_eq!(reason(|state| state.gpus.clear()), "Starting");
        assert_eq!(reason(|state| (state.gpus_listed, state.gpus) = (true, [].into())), "NoHealthyGpu");
    }
}
