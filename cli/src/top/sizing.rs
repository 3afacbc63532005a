//! Corrects the suggested size of a container that ran out of CUDA memory, since its peak understates what it needs.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::Result;
use gpushare_api::key::Key;

use super::report::Overview;
use crate::{
    cluster::{Cluster, all},
    out_of_memory::{self, OutOfMemory},
    pods,
};

/// A search lists every pod and reads logs, which is too much for each frame of `--watch`.
const SEARCH_INTERVAL: Duration = Duration::from_secs(30);
const MAX_NOTES: usize = 10;

#[derive(Default)]
pub struct Sizing(Cell<Option<(Instant, Vec<OutOfMemory>)>>);

impl Sizing {
    pub async fn correct(&self, cluster: &Cluster, node: Option<&str>, report: &mut Overview) -> Result<()> {
        let (time, failures) = match self.0.take().filter(|(time, _)| time.elapsed() < SEARCH_INTERVAL) {
            Some(recent) => recent,
            None => {
                let live = all().fields("status.phase!=Succeeded,status.phase!=Failed");
                let keep =
                    |pod: &_| out_of_memory::has_failed_container(pod) && node.is_none_or(|_| pods::node(pod) == node);
                let pods = cluster.list_where(cluster.in_scope(), live, keep).await?.unwrap_or_default();
                (Instant::now(), out_of_memory::find(cluster, &pods, false).await)
            }
        };
        apply(&failures, report);
        self.0.set(Some((time, failures)));
        Ok(())
    }
}

fn apply(failures: &[OutOfMemory], report: &mut Overview) {
    for row in &mut report.pods {
        let pod = Key::new(&row.namespace, &row.pod);
        if let Some(failure) = failures.iter().find(|failure| failure.pod == pod && failure.container == row.container)
        {
            row.suggested_gib = failure.suggested_gib();
        }
    }
    report.notes.extend(failures.iter().take(MAX_NOTES).map(|failure| {
        let OutOfMemory { pod, container, .. } = failure;
        format!("{pod} ({container}) ran out of CUDA memory within {}: {}.", failure.limit(), failure.cure())
    }));
}
