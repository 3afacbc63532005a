//! `kubectl gpushare doctor`. It gathers [`Facts`] from the cluster, and the checks turn them into [`Finding`]s:
//! `control` for the operator and the scheduler, then `nodes`, `shares` and `pod`.

mod control;
mod facts;
mod finding;
mod neighbours;
mod nodes;
mod pod;
mod shares;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use serde::Serialize;

use self::{
    facts::Facts,
    finding::{Finding, Outcome},
};
use crate::{
    cluster::{self, Cluster},
    terminal::{self, Format},
};

#[derive(clap::Args)]
pub struct Options {
    /// Check this pod, with its share and its node
    #[arg(value_parser = pod_name, conflicts_with = "all_namespaces")]
    pod: Option<String>,
}

/// Also accepts `pod/NAME`, which `kubectl get -o name` prints.
fn pod_name(text: &str) -> Result<String, &'static str> {
    cluster::name(["pod/", "pods/"].iter().find_map(|kind| text.strip_prefix(kind)).unwrap_or(text))
}

#[derive(Serialize)]
struct DoctorReport {
    healthy: bool,
    findings: Vec<Finding>,
}

pub async fn run(cluster: &Cluster, options: &Options, format: Option<Format>) -> Result<ExitCode> {
    let findings = examine(&Facts::gather(cluster, options.pod.as_deref()).await?);
    ensure!(
        findings.iter().any(|finding| finding.status != Outcome::Skipped),
        "your rights allow no check in the namespace {}: pass -n with one that you may view",
        cluster.namespace()
    );
    let diagnosis =
        DoctorReport { healthy: findings.iter().all(|finding| finding.status != Outcome::Failed), findings };
    terminal::print(
        &format.map_or_else(|| Ok(finding::draw(&diagnosis.findings)), |format| format.write(&diagnosis))?,
    )?;
    Ok(if diagnosis.healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Each part comes before those that depend on it, so the first failure is the one to fix first.
fn examine(facts: &Facts) -> Vec<Finding> {
    if let Some(absent) = control::installation(facts) {
        return vec![absent];
    }
    [control::check, nodes::check, shares::check, pod::check].iter().flat_map(|check| check(facts)).collect()
}
