//! `kubectl gpushare top`. It reads pods, GpuShares, ResourceQuotas and, if the user may list them, GpuNodes. [`report`]
//! and `team` turn them into rows, and [`draw`] into bars and tables. In a large cluster `live` first asks the plugins
//! for their usage.

mod draw;
mod live;
pub mod machine;
mod report;
mod sizing;
mod team;
pub mod watch;

use anyhow::{Result, bail};

use self::{report::Overview, team::TeamRows};
use crate::{
    cluster::{self, Cluster, ListError, all, named},
    pods,
    terminal::Format,
};

pub use self::report::suggested_gib;

#[derive(clap::Args)]
pub struct Options {
    /// Show only this node
    #[arg(long, value_parser = cluster::name)]
    node: Option<String>,
    #[command(flatten)]
    watch: watch::WatchOptions,
}

pub async fn run(cluster: &Cluster, options: &Options, format: Option<Format>) -> Result<()> {
    let sizing = sizing::Sizing::default();
    let frame = async || {
        let mut report = gather(cluster, options.node.as_deref()).await?;
        sizing.correct(cluster, options.node.as_deref(), &mut report).await?;
        format.map_or_else(|| Ok(draw::report(&report)), |format| format.write(&report))
    };
    watch::show(frame, &options.watch, format).await
}

async fn gather(cluster: &Cluster, node: Option<&str>) -> Result<Overview> {
    let namespace = (!cluster.all_namespaces).then(|| cluster.namespace());
    let pods = async |phases| cluster.list_where(cluster.in_scope(), all().fields(phases), pods::asks_for_gpu).await;
    let shares = cluster.list(cluster.in_scope(), all()).await?;
    let mut report = match cluster.list(cluster.all_objects(), named(node)).await? {
        Ok(mut nodes) => {
            if let (Some(node), []) = (node, &nodes[..]) {
                bail!("gpushare has no node {node}: `kubectl get gpunodes` lists those that it has");
            }
            let note = live::refresh(cluster, &mut nodes, namespace).await;
            let mut report = Overview::of_nodes(&nodes, pods("status.phase=Pending").await?, namespace);
            report.notes.extend(report::note_on_cluster(&nodes, node).into_iter().chain(note));
            report
        }
        Err(ListError::NoSuchKind) => bail!("gpushare is not installed in this cluster: install its Helm chart"),
        Err(ListError::Forbidden) => match &shares {
            Ok(shares) => Overview::of_shares(shares, pods("status.phase!=Succeeded,status.phase!=Failed").await?),
            Err(ListError::NoSuchKind) => bail!("gpushare is not installed in this cluster: install its Helm chart"),
            Err(ListError::Forbidden) => bail!(
                "you may list neither GpuNodes nor the GpuShares of {}: pass -n with a namespace that you may view",
                namespace.map_or("all namespaces".into(), |name| format!("the namespace {name}"))
            ),
        },
    };
    if node.is_none() {
        let quotas = cluster.list(cluster.in_scope(), all()).await?;
        for (rows, kind, is_missing) in
            [("Shares", "GpuShares", shares.is_err()), ("Quotas", "ResourceQuotas", quotas.is_err())]
        {
            report
                .notes
                .extend(is_missing.then(|| format!("{rows} are left out, since you may not list {kind} here.")));
        }
        report.team = TeamRows::of(&shares.unwrap_or_default(), &quotas.unwrap_or_default());
    }
    report.namespace = namespace.map(String::from);
    report.retain_node(node);
    Ok(report)
}
