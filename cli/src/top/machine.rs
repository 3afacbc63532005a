//! `gpushare top`: the same rows for one machine's runs, without the columns that only a cluster has.

use anyhow::Result;
use gpushare_api::{
    GpuNode,
    node::{GpuNodeSpec, GpuNodeStatus},
};

use super::{
    draw,
    report::{Overview, WaitingRow},
    watch::{self, WatchOptions},
};
use crate::{
    machine::Machine,
    terminal::{Format, plain, table},
};

/// Of a cluster's columns: a run has no namespace and no share.
const LEFT_OUT: [usize; 2] = [0, 3];

pub async fn run(
    mut ask: impl AsyncFnMut() -> Result<Machine>,
    options: &WatchOptions,
    format: Option<Format>,
) -> Result<()> {
    let frame = async || {
        let report = overview(ask().await?);
        format.map_or_else(|| Ok(text(&report)), |format| format.write(&report))
    };
    watch::show(frame, options, format).await
}

fn overview(Machine { name, gpus, waiting, .. }: Machine) -> Overview {
    let status = Some(GpuNodeStatus { gpus, ..GpuNodeStatus::default() });
    let node = GpuNode { status, ..GpuNode::new(&name, GpuNodeSpec::default()) };
    let row = |(pid, message): (u32, String)| WaitingRow {
        namespace: String::new(),
        pod: pid.to_string(),
        share: None,
        node: None,
        reason: "NoRoom".into(),
        message,
    };
    Overview { waiting: waiting.into_iter().map(row).collect(), ..Overview::of_nodes(&[node], Ok(Vec::new()), None) }
}

fn text(report: &Overview) -> String {
    let mut sections = vec![draw::gpus(&report.gpus)];
    let titles =
        draw::header(&["PID", "COMMAND", "GPU", "USED", "PEAK", "BOOKED", "SUGGESTED", "COMPUTE", "BUSY", "MPS"]);
    let runs = report.pods.iter().map(|run| {
        draw::pod(run).into_iter().enumerate().filter(|(at, _)| !LEFT_OUT.contains(at)).map(|(_, cell)| cell).collect()
    });
    sections.push(match report.pods[..] {
        [] => "No run of yours is on a GPU.\n".into(),
        _ => table(&Vec::from_iter([titles].into_iter().chain(runs))),
    });
    if !report.waiting.is_empty() {
        let rows = report.waiting.iter().map(|run| vec![plain(&run.pod), plain(&run.message)]);
        sections.push(table(&Vec::from_iter([draw::header(&["WAITING", "REASON"])].into_iter().chain(rows))));
    }
    sections.join("\n")
}
