//! Describes the GPUs and runs as a GpuNode would, so that the cluster's views can show them. Nothing here does I/O.

use gpushare_api::node::{Attachment, Gpu, Health, MAX_CONTEXTS, Mode, Tenant};

use super::{
    booking::Card,
    environment, frontend,
    runs::{Run, Runs, Stage},
};
use crate::protocol::Snapshot;

pub fn snapshot(driver_version: &str, cards: &[Card], runs: &Runs) -> Snapshot {
    let waiting = runs.all.iter().filter_map(|run| match &run.stage {
        Stage::Waiting(why) if !why.is_empty() => Some((run.join.clone(), why.clone())),
        _ => None,
    });
    Snapshot {
        driver_version: driver_version.into(),
        gpus: cards.iter().map(|card| gpu(card, runs)).collect(),
        waiting: waiting.collect(),
        unprotected: runs.all.iter().find_map(|run| run.holding.refused.clone()),
    }
}

fn gpu(card: &Card, runs: &Runs) -> Gpu {
    let (info, status) = (&card.info, runs.statuses.get(&card.info.uuid));
    let tenants: Vec<_> = runs.booked_on(&info.uuid).map(|run| tenant(card, runs, run)).collect();
    let (health, message) = match (&card.problem, status) {
        (Some(problem), _) => (Health::Failed, Some(problem.clone())),
        (None, Some(status)) => (status.health, status.message.clone()),
        (None, None) => (Health::Starting, Some("unchecked until a run or doctor starts MPS".into())),
    };
    let usage = runs.booked_on(&info.uuid).map(|run| runs.usage(&info.uuid, run));
    Gpu {
        index: info.index,
        uuid: info.uuid.clone(),
        model: info.model.clone(),
        memory_mib: info.memory_mib,
        shareable_gib: info.shareable_gib(),
        free_gib: card.free_gib(),
        external_gib: card.external_gib,
        health,
        message,
        mode: if tenants.is_empty() { Mode::Free } else { Mode::Shared },
        mps: status.map(|status| status.mps).unwrap_or_default(),
        contexts: usage.map(|usage| usage.processes - usage.outside_mps).sum(),
        max_contexts: MAX_CONTEXTS,
        utilization_percent: status.and_then(|status| status.utilization_percent),
        recent_faults: status.map_or(0, |status| status.recent_faults),
        tenants,
        ..Gpu::default()
    }
}

fn tenant(card: &Card, runs: &Runs, run: &Run) -> Tenant {
    let usage = runs.usage(&card.info.uuid, run);
    Tenant {
        pod: run.join.pid.to_string(),
        container: run.join.command.clone(),
        limit_gib: Some(frontend::holder(runs, &card.info, run).gib()),
        compute_limit_percent: run.compute_limit.map(|limit| {
            if usage.cannot_burst { environment::plain_cap(&run.join.settings, &card.info) } else { limit }
        }),
        compute_burst: run.join.settings.compute_burst && !usage.cannot_burst,
        busy_percent: usage.busy_percent,
        used_mib: usage.used_mib,
        peak_mib: usage.peak_mib,
        processes: usage.processes,
        mps: match (usage.processes, usage.outside_mps) {
            (0, _) => Attachment::Idle,
            (_, 0) => Attachment::Attached,
            _ => Attachment::Outside,
        },
        ..Tenant::default()
    }
}
