//! `cordon`, `uncordon`, `drain`, `reserve` and `unreserve`: the commands for one GPU, which `target` names.
//!
//! Each makes one change to the GPU's entry in its GpuNode's spec (`settings`). Placement, the device plugin and the
//! operator act on that. `drain` then waits for the GPU to empty, and `remaining` says why a pod is still there.

mod drain;
mod remaining;
mod settings;
mod target;

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use gpushare_api::{GpuNode, gpu_settings::GpuSettings, key::Key};
use k8s_openapi::api::core::v1::Namespace;
use serde::Serialize;

pub use self::{
    drain::{DrainOptions, drain},
    settings::Change,
    target::names,
};
use self::{settings::Written, target::Target};
use crate::{
    cluster::{self, Cluster},
    terminal::{self, Format, plain},
};

#[derive(clap::Args)]
pub struct Options {
    /// The node and the GPU's index on it, such as node-1/0 or node-1/gpu0
    #[arg(value_name = "NODE/INDEX")]
    gpu: Target,
    /// Only say what would change. With =server, the API server checks the change too
    #[arg(long, value_name = "MODE", num_args = 0..=1, require_equals = true, default_missing_value = "client")]
    dry_run: Option<DryRun>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DryRun {
    None,
    Client,
    Server,
}

impl Options {
    fn dry_run(&self) -> DryRun {
        self.dry_run.unwrap_or(DryRun::None)
    }
}

impl DryRun {
    fn suffix(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Client => " (dry run)",
            Self::Server => " (server dry run)",
        }
    }
}

#[derive(clap::Args)]
pub struct ReserveOptions {
    #[command(flatten)]
    options: Options,
    /// The only namespace whose new pods the GPU will take
    #[arg(long = "for", value_name = "NAMESPACE", value_parser = cluster::name)]
    reserved_for: String,
}

/// What `-o` prints.
#[derive(Serialize)]
struct Report<'a> {
    node: &'a str,
    #[serde(flatten)]
    settings: GpuSettings,
    changed: bool,
}

pub async fn set(cluster: &Cluster, options: &Options, change: &Change, format: Option<Format>) -> Result<()> {
    let written = settings::write(cluster, &options.gpu, change, options.dry_run()).await?;
    if format.is_none() {
        terminal::print(&outcome(options, change, &written))?;
    }
    if let Change::Reserve(namespace) = change {
        let others = pods_of_others(&written.node, &options.gpu, namespace);
        if !others.is_empty() {
            let gpu = &options.gpu;
            let cure = format!("To move them, run `kubectl gpushare drain {gpu}`, and then `uncordon`");
            eprintln!("Warning: pods of other namespaces keep running on it: {}. {cure}", plain(&others.join(", ")));
        }
    }
    print_report(&options.gpu, &written, format)
}

pub async fn reserve(cluster: &Cluster, options: &ReserveOptions, format: Option<Format>) -> Result<()> {
    let namespace = &options.reserved_for;
    // A user who may not read namespaces is taken at their word.
    if cluster.ask(cluster.all_objects::<Namespace>().get(namespace)).await?.is_err_and(|status| status.code == 404) {
        bail!("there is no namespace {namespace}: create it first, or see `kubectl get namespaces`");
    }
    set(cluster, &options.options, &Change::Reserve(namespace.clone()), format).await
}

/// One line, as kubectl prints for a node.
fn outcome(options: &Options, change: &Change, written: &Written) -> String {
    let already = if written.is_changed() { "" } else { "already " };
    let former = match (change, &written.before.reserved_for) {
        (Change::Reserve(_), Some(former)) if written.is_changed() => format!(", and no longer for {former}"),
        _ => String::new(),
    };
    plain(&format!("GPU {} {already}{change}{former}{}", options.gpu, options.dry_run().suffix())) + "\n"
}

fn print_report(target: &Target, written: &Written, format: Option<Format>) -> Result<()> {
    if let Some(format) = format {
        let report = Report { node: &target.node, settings: written.after.clone(), changed: written.is_changed() };
        terminal::print(&format.write(&report)?)?;
    }
    Ok(())
}

fn pods_of_others(node: &GpuNode, target: &Target, namespace: &str) -> Vec<String> {
    let tenants = target.find(node).into_iter().flat_map(|gpu| &gpu.tenants);
    let others = tenants.filter(|tenant| tenant.namespace != namespace);
    let pods: BTreeSet<_> = others.map(|tenant| Key::new(&tenant.namespace, &tenant.pod).to_string()).collect();
    pods.into_iter().collect()
}
