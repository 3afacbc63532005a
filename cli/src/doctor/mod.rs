//! `kubectl gpushare doctor`. It gathers [`Facts`] from the cluster, and the checks turn them into [`Finding`]s:
//! `control` for the operator and the scheduler, then `nodes`, `shares` and `pod`.
//!
//! `facts` reads the cluster's own parts. `inventory` reads the teams' workloads, which `family` groups with their pods,
//! and `trials` asks the webhook about them. `nodes` calls `neighbours` and `restrictions` for each GPU, and `shares`
//! calls `workloads` and `replicas` for each family. `target` is the object that the command line names.

mod control;
mod facts;
mod family;
mod finding;
mod inventory;
pub mod machine;
mod neighbours;
mod nodes;
mod pod;
mod replicas;
mod restrictions;
mod shares;
mod target;
mod trials;
mod workloads;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use serde::Serialize;

use self::{
    facts::Facts,
    finding::{Finding, Outcome},
    target::Target,
};
pub use self::{
    inventory::names_of,
    target::{KINDS, built_in_kind},
};
use crate::{
    cluster::Cluster,
    terminal::{self, Format},
};

#[derive(clap::Args)]
pub struct Options {
    /// Check one pod or workload, with its share and its nodes: web-0, deploy/web, sts/db, job/train, cronjob/nightly
    #[arg(value_name = "POD | KIND/NAME | KIND", conflicts_with = "all_namespaces")]
    pub object: Option<String>,
    /// The name, after a KIND
    name: Option<String>,
}

#[derive(Serialize)]
struct DoctorReport {
    healthy: bool,
    findings: Vec<Finding>,
}

pub async fn run(cluster: &Cluster, options: &Options, format: Option<Format>) -> Result<ExitCode> {
    let target = options.object.as_ref().map(|object| Target::parse(object, options.name.as_deref())).transpose()?;
    let findings = examine(&Facts::gather(cluster, target).await?);
    ensure!(
        findings.iter().any(|finding| finding.status != Outcome::Skipped),
        "your rights allow no check in the namespace {}: pass -n with one that you may view",
        cluster.namespace()
    );
    print(findings, format)
}

fn print(findings: Vec<Finding>, format: Option<Format>) -> Result<ExitCode> {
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
