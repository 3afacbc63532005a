//! `kubectl gpushare top`. It reads pods, GpuShares, ResourceQuotas and, if the user may list them, GpuNodes. [`report`]
//! and `team` turn them into rows, and [`draw`] into bars and tables. In a large cluster `live` first asks the plugins
//! for their usage.

mod draw;
mod live;
mod report;
mod sizing;
mod team;

use std::time::Duration;

use anyhow::{Result, bail};
use console::{Style, Term, truncate_str};
use tokio::time::sleep;

use self::{report::Overview, team::TeamRows};
use crate::{
    cluster::{self, Cluster, ListError, all, named},
    pods,
    terminal::{self, Format},
};

pub use self::report::suggested_gib;

const MIN_INTERVAL: Duration = Duration::from_millis(500);
const HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[K";
const CLEAR_BELOW: &str = "\x1b[J";

#[derive(clap::Args)]
pub struct Options {
    /// Show only this node
    #[arg(long, value_parser = cluster::name)]
    node: Option<String>,
    /// Keep it up to date
    #[arg(long, short)]
    watch: bool,
    /// With --watch: the time between two updates
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = cluster::duration)]
    interval: Duration,
}

pub async fn run(cluster: &Cluster, options: &Options, format: Option<Format>) -> Result<()> {
    let sizing = sizing::Sizing::default();
    let frame = async || {
        let mut report = gather(cluster, options.node.as_deref()).await?;
        sizing.correct(cluster, options.node.as_deref(), &mut report).await?;
        format.map_or_else(|| Ok(draw::report(&report)), |format| format.write(&report))
    };
    let mut latest = frame().await?;
    let screen = Some(Term::stdout()).filter(|screen| options.watch && format.is_none() && screen.is_term());
    let (mut shown, mut warning) = (String::new(), None::<String>);
    loop {
        let output = match &screen {
            Some(screen) => fit(&(warning.take().unwrap_or_default() + &latest), screen.size()),
            None if options.watch && format.is_none() => format!("{latest}\n"),
            None => latest.clone(),
        };
        if output != shown && !terminal::print(&output)? || !options.watch {
            return Ok(());
        }
        shown = output;
        sleep(options.interval.max(MIN_INTERVAL)).await;
        match frame().await {
            Ok(frame) => latest = frame,
            Err(error) if screen.is_some() => {
                warning = Some(terminal::text(&format!("Out of date: {error:#}"), &Style::new().red()) + "\n");
            }
            Err(error) => eprintln!("warning: {}", terminal::explain(&error)),
        }
    }
}

/// Draws a frame over the last one, cut to the screen so that nothing scrolls.
fn fit(frame: &str, (rows, columns): (u16, u16)) -> String {
    let (mut lines, room) = (Vec::from_iter(frame.lines()), usize::from(rows.max(2)) - 1);
    let more = format!("{} more lines: see --node and --namespace", (lines.len() + 1).saturating_sub(room));
    if lines.len() > room {
        lines.splice(room - 1.., [more.as_str()]);
    }
    let cut = lines.iter().map(|line| format!("{CLEAR_LINE}{}\n", truncate_str(line, columns.max(2).into(), "…")));
    format!("{HOME}{}{CLEAR_BELOW}", cut.collect::<String>())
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
            report.notes.extend(note);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_cut_to_the_screen() {
        let seen = |size| console::strip_ansi_codes(&fit("one\ntwo two\nthree\nfour\n", size)).into_owned();
        assert_eq!(seen((5, 80)), "one\ntwo two\nthree\nfour\n");
        assert_eq!(seen((4, 6)), "one\ntwo t…\n2 mor…\n");
        assert_eq!(seen((0, 0)), "4…\n");
    }
}
