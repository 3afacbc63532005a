//! Finds the share containers that ran out of CUDA memory. CUDA refuses the allocation inside the process, so the peak
//! never shows it, and only the container's termination message or its log tells.

use std::{collections::HashMap, time::Duration};

use futures::{StreamExt, stream};
use gpushare_api::{Size, key::Key, names::MEMORY_RESOURCE, pod, record::Record};
use k8s_openapi::{
    api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod},
    jiff::{SignedDuration, Timestamp},
};
use kube::{ResourceExt, api::LogParams};
use tokio::time::timeout;

use crate::{cluster::Cluster, pods};

const MAX_LOGS: usize = 32;
const LOGS_AT_ONCE: usize = 16;
const LOG_TIMEOUT: Duration = Duration::from_secs(3);
const LOG_LINES: i64 = 100;
const LOG_BYTES: i64 = 256 << 10;
const MAX_QUOTED_CHARS: usize = 200;
/// After so long without a crash, the kubelet too forgets a container's earlier ones.
const RECOVERY_TIME: SignedDuration = SignedDuration::from_mins(10);

/// A line with one of these, in lower case, is CUDA's error in the words of a driver, a library or a framework.
const SIGNS: [&str; 12] = [
    "cuda out of memory",
    "cuda error: out of memory",
    "cuda_error_out_of_memory",
    "cudaerrormemoryallocation",
    "cuda.outofmemoryerror",
    "torch.outofmemoryerror",
    "cuda.memory.outofmemoryerror",
    "cublas_status_alloc_failed",
    "cudnn_status_alloc_failed",
    "resource_exhausted: out of memory",
    "oom when allocating tensor",
    "no available memory for the cache blocks",
];

#[derive(Clone, Debug)]
pub struct OutOfMemory {
    pub pod: Key,
    pub container: String,
    pub limit_gib: u32,
    /// The share's `memoryPerProcess`, if it is the lower limit.
    pub per_process: Option<Size>,
    /// The line that shows it.
    pub line: String,
    /// False if the container has run for a while since, or has survived the error.
    pub is_crashing: bool,
    /// The size of the allocation that was refused, if the line gives it.
    refused_mib: Option<u64>,
}

impl OutOfMemory {
    /// The next size to try: room for the refused allocation on top of a full share, or else half as much again. There
    /// is none if a larger share would not help.
    pub fn suggested_gib(&self) -> Option<u32> {
        let more = self.refused_mib.map_or(self.limit_gib.div_ceil(2), |mib| mib.div_ceil(1024) as u32);
        self.per_process.is_none().then(|| self.limit_gib.saturating_add(more))
    }

    pub fn cure(&self) -> String {
        match self.suggested_gib() {
            Some(gib) => format!(
                "raise the share's memory to {gib}Gi or more and replace the pod, or make the program use less, as with \
                 a smaller batch"
            ),
            None => "raise the share's memoryPerProcess or leave it out, and replace the pod".into(),
        }
    }

    /// The limit that the container ran into.
    pub fn limit(&self) -> String {
        match &self.per_process {
            Some(size) => format!("its memoryPerProcess of {size}"),
            None => format!("its share of {} GiB", self.limit_gib),
        }
    }
}

/// One run of a share container, whose last words may tell.
struct Run<'a> {
    pod: &'a Pod,
    status: &'a ContainerStatus,
    limit_gib: u32,
    /// `None` while it runs.
    end: Option<&'a ContainerStateTerminated>,
    is_previous: bool,
}

/// Each share container's last failed run. With `running`, then also its present run.
fn runs(pod: &Pod, running: bool) -> impl Iterator<Item = Run<'_>> {
    let containers = pod::requests(pod, MEMORY_RESOURCE).filter_map(move |(container, limit_gib)| {
        Some((pods::statuses(pod).find(|status| status.name == container.name)?, limit_gib))
    });
    containers.flat_map(move |(status, limit_gib)| {
        let [now, before] = [&status.state, &status.last_state].map(|state| state.as_ref()?.terminated.as_ref());
        let failed = now.or(before).filter(|end| end.exit_code != 0 && end.reason.as_deref() != Some("OOMKilled"));
        let is_running = status.state.as_ref().is_some_and(|state| state.running.is_some());
        let failed = failed.map(|end| Run { pod, status, limit_gib, end: Some(end), is_previous: now.is_none() });
        let present = (running && is_running).then_some(Run { pod, status, limit_gib, end: None, is_previous: false });
        failed.into_iter().chain(present)
    })
}

/// Whether one of the pod's share containers has failed, so that [`find`] would look at it.
pub fn has_failed_container(pod: &Pod) -> bool {
    runs(pod, false).next().is_some()
}

impl Run<'_> {
    fn judge(&self, text: &str, now: Timestamp) -> Option<OutOfMemory> {
        let line = text.lines().rev().find(|line| is_sign(line))?.trim();
        let is_running = self.status.state.as_ref().is_some_and(|state| state.running.is_some());
        let is_recent = |end: &ContainerStateTerminated| {
            end.finished_at.as_ref().is_none_or(|time| now.duration_since(time.0) < RECOVERY_TIME)
        };
        let per_process = Record::of(self.pod).and_then(|record| record.share?.spec.memory_per_process);
        Some(OutOfMemory {
            pod: Key::of(&self.pod.metadata),
            container: self.status.name.clone(),
            limit_gib: self.limit_gib,
            per_process: per_process.filter(|size| size.mib() < u64::from(self.limit_gib) * 1024),
            line: line.chars().take(MAX_QUOTED_CHARS).collect(),
            is_crashing: self.end.is_some_and(|end| !is_running || is_recent(end)),
            refused_mib: refused_mib(line),
        })
    }

    async fn log(&self, cluster: &Cluster) -> Option<String> {
        let which = LogParams {
            container: Some(self.status.name.clone()),
            previous: self.is_previous,
            tail_lines: Some(LOG_LINES),
            limit_bytes: Some(LOG_BYTES),
            ..LogParams::default()
        };
        let pods = cluster.in_namespace::<Pod>(&self.pod.namespace()?);
        // A log need not be UTF-8, and the limit may cut a character in two.
        let read = async {
            let mut bytes = Vec::new();
            let mut log = std::pin::pin!(pods.log_stream(&self.pod.name_any(), &which).await.ok()?);
            futures::AsyncReadExt::read_to_end(&mut log, &mut bytes).await.ok()?;
            Some(String::from_utf8_lossy(&bytes).into_owned())
        };
        timeout(LOG_TIMEOUT, read).await.ok()?
    }
}

fn is_sign(line: &str) -> bool {
    let line = line.to_lowercase();
    let has_code_2 = ["cuda error 2", "cuda error: 2", "cuda failure 2"].iter().any(|words| {
        line.split_once(words).is_some_and(|(_, rest)| !rest.starts_with(|next: char| next.is_ascii_digit()))
    });
    has_code_2
        || SIGNS.iter().any(|sign| line.contains(sign))
        || line.contains("cuda") && line.contains("out of memory")
}

/// Reads PyTorch's "Tried to allocate 2.50 GiB".
fn refused_mib(line: &str) -> Option<u64> {
    let mut words = line.split_once("Tried to allocate ")?.1.split(' ');
    let (number, unit) = (words.next()?, words.next()?.get(..2)?);
    Some(format!("{number}{unit}").parse::<Size>().ok()?.mib())
}

/// At most one for each container. It reads a bounded number of logs, and passes over those that it cannot read. With
/// `running`, it also finds a container that logged the error and carried on.
pub async fn find<'a>(cluster: &Cluster, pods: impl IntoIterator<Item = &'a Pod>, running: bool) -> Vec<OutOfMemory> {
    let (now, mut found, mut unread) = (Timestamp::now(), Vec::new(), Vec::new());
    let mut of_template = HashMap::<_, usize>::new();
    for run in pods.into_iter().flat_map(|pod| runs(pod, running)) {
        match run.end.and_then(|end| run.judge(end.message.as_deref()?, now)) {
            Some(failure) => found.push(failure),
            None => {
                let count = of_template.entry(pod::template(run.pod)).or_default();
                *count += 1;
                unread.push((pod::has_ended(run.pod), *count, run));
            }
        }
    }
    // Live pods first, and one of each workload before a second of any.
    unread.sort_by_key(|(has_ended, count, _)| (*has_ended, *count));
    let logs = unread.iter().take(MAX_LOGS).map(async |(.., run)| run.judge(&run.log(cluster).await?, now));
    found.extend(stream::iter(logs).buffered(LOGS_AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten());
    found.sort_by_key(|failure| (failure.pod.clone(), failure.container.clone(), !failure.is_crashing));
    found.dedup_by_key(|failure| (failure.pod.clone(), failure.container.clone()));
    found
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    const TORCH: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0 has";

    #[test]
    fn the_error_is_known_in_each_frameworks_words() {
        for (line, expected) in [
            (TORCH, true),
            ("XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes", true),
            ("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 800 bytes", true),
            ("cudaMalloc failed: out of memory", true),
            ("cuMemAlloc_v2 gave CUDA error 2", true),
            ("cuCtxSetCurrent gave CUDA error 201", false),
            ("java.lang.OutOfMemoryError: Java heap space", false),
            ("fatal error: runtime: out of memory", false),
        ] {
            assert_eq!(is_sign(line), expected, "{line}");
        }
    }

    #[test]
    fn the_last_failed_run_counts_and_the_suggestion_is_above_the_limit() {
        let now: Timestamp = "2026-01-01T01:00:00Z".parse().unwrap();
        let judged = |state: &Value, last_state: &Value, text| {
            let spec = json!({"containers": [{"name": "c", "resources": {"limits": {MEMORY_RESOURCE: "4"}}}]});
            let status = json!({"containerStatuses": [{"name": "c", "state": state, "lastState": last_state}]});
            let pod = from_value(json!({"spec": spec, "status": status})).unwrap();
            let run = runs(&pod, false).next()?;
            run.judge(text, now).map(|failure| (run.is_previous, failure.is_crashing, failure.suggested_gib().unwrap()))
        };
        let ended = |code, time| json!({"terminated": {"exitCode": code, "finishedAt": format!("2026-01-01T{time}Z")}});
        let (running, waiting) = (json!({"running": {}}), json!({"waiting": {}}));
        assert_eq!(judged(&waiting, &ended(1, "00:59:00"), TORCH), Some((true, true, 7)));
        assert_eq!(judged(&ended(1, "00:00:00"), &json!({}), "CUDA error 2"), Some((false, true, 6)));
        assert_eq!(judged(&running, &ended(1, "00:59:00"), TORCH), Some((true, true, 7)));
        assert_eq!(judged(&running, &ended(1, "00:00:00"), TORCH), Some((true, false, 7)));
        assert_eq!(judged(&ended(0, "00:59:00"), &ended(1, "00:58:00"), TORCH), None);
        assert_eq!(judged(&waiting, &ended(1, "00:59:00"), "KeyError"), None);
    }
}
