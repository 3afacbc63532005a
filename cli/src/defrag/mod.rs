//! `kubectl gpushare defrag`. It reads the cluster into a `snapshot`, has `gpushare_placement` find the pods to move for
//! a waiting one, and prints that as a `report`. With `--apply`, `apply` moves them.

mod apply;
mod report;
mod snapshot;

use std::{process::ExitCode, time::Duration};

use anyhow::{Result, ensure};

use self::snapshot::Snapshot;
use crate::{
    cluster::{self, Cluster, Connection},
    terminal::{self, Format},
};

#[derive(clap::Args)]
pub struct Options {
    /// Make room for this pod [default: the first waiting pod that moves can help, in every namespace unless -n is given]
    #[arg(value_parser = pod_name, conflicts_with = "all_namespaces")]
    pod: Option<String>,
    /// Evict the plan's pods one at a time, keep the freed room for the waiting pod, and wait until all of them run
    #[arg(long)]
    apply: bool,
    /// How long --apply may take; 0 waits for ever
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = cluster::duration)]
    timeout: Duration,
}

fn pod_name(text: &str) -> Result<String, &'static str> {
    cluster::name(text.strip_prefix("pod/").unwrap_or(text))
}

pub async fn run(connection: Connection, options: &Options, format: Option<Format>) -> Result<ExitCode> {
    let in_one_namespace = options.pod.is_some() || connection.names_a_namespace();
    let cluster = Cluster::connect(connection.without_retries()).await?;
    let namespace = in_one_namespace.then(|| cluster.namespace());
    let snapshot = Snapshot::gather(&cluster).await?;
    let waiting: Vec<_> = snapshot.waiting(namespace, options.pod.as_deref()).collect();
    if let Some(pod) = &options.pod {
        let namespace = cluster.namespace();
        ensure!(!waiting.is_empty(), "no pod {pod} is waiting for a GPU in the namespace {namespace}: check -n");
    }
    let (mut report, plan) = report::examine(&snapshot, &waiting);
    if format.is_none() {
        terminal::print(&report.draw(options.apply))?;
    }
    if let Some((pod, plan)) = plan.filter(|_| options.apply) {
        ensure!(snapshot.can_hold_gpus, "gpushare's scheduler is too old to keep the freed room: upgrade the chart");
        apply::apply(&cluster, &pod, plan, options.timeout, format).await?;
        report.applied = true;
    }
    if let Some(format) = format {
        terminal::print(&format.write(&report)?)?;
    }
    let is_stuck = options.apply && !report.applied && !waiting.is_empty();
    Ok(if is_stuck { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
