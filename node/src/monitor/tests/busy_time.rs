//! Each container's busy time, and what it is told of its burst.

use std::time::Duration;

use tokio::{io::AsyncWriteExt, net::UnixStream, task::yield_now, time::timeout};

use super::Harness;
use crate::{
    fixtures::allocation,
    monitor::{ContainerUsage, GpuEvent},
    process::ProcessTable,
};

impl Harness {
    /// Connects a process to the activity socket, and returns its end.
    fn connect(&self, pid: u32) -> UnixStream {
        let (ours, theirs) = UnixStream::pair().unwrap();
        tokio::spawn(self.activity.clone().converse(pid, self.fake.open(pid).unwrap().owner().unwrap(), ours));
        theirs
    }

    fn usage_of(&self, workload: &str) -> ContainerUsage {
        self.status().usage[&allocation(workload, None).id]
    }

    async fn poll_until_usage(&mut self, workload: &str, holds: impl Fn(ContainerUsage) -> bool) {
        let wait = async {
            while !holds(self.usage_of(workload)) {
                self.monitor.poll(&[]).await;
                yield_now().await;
            }
        };
        timeout(Duration::from_secs(30), wait).await.expect("the usage never came");
    }
}

#[tokio::test]
async fn busy_time_adds_up_and_is_unknown_while_a_process_does_not_report() {
    let mut harness = Harness::healthy().await;
    harness.machine().spawn_client(1, "a", 600);
    harness.machine().spawn_client(2, "b", 600);
    let mut process = harness.connect(1);
    harness.poll_for_seconds(10).await;
    let windows: String = (0..25).map(|window| format!("busy {window} {}\n", 0xffff)).collect();
    process.write_all(windows.as_bytes()).await.unwrap();
    harness.poll_until_usage("a", |usage| usage.busy == Some(Duration::from_secs(4))).await;
    assert_eq!(harness.usage_of("a").busy_percent, Some(40));
    assert_eq!((harness.usage_of("b").busy, harness.usage_of("b").busy_percent), (None, None));

    harness.poll_for_seconds(11).await;
    assert_eq!(
        (harness.usage_of("a").busy, harness.usage_of("a").busy_percent),
        (Some(Duration::from_secs(4)), Some(0))
    );
    assert_eq!(harness.take_events(), []);
}

#[tokio::test]
async fn a_container_is_told_once_that_it_cannot_burst_or_that_its_work_was_not_confined() {
    let mut harness = Harness::healthy().await;
    harness.machine().allocations.iter_mut().for_each(|allocation| allocation.burst = true);
    harness.machine().spawn_client(1, "a", 600);
    harness.machine().spawn_client(2, "b", 600);
    let mut process = harness.connect(1);
    for (lines, total) in [("burst 50\nunconfined 3\n", 3), ("unconfined 4\n", 7)] {
        process.write_all(lines.as_bytes()).await.unwrap();
        harness.poll_until_usage("a", |usage| usage.unconfined_launches == total).await;
        harness.poll_for_seconds(10).await;
    }
    let [a, b] = ["a", "b"].map(|workload| allocation(workload, None).id);
    assert_eq!(
        harness.take_events(),
        [GpuEvent::WorkUnconfined { container: a }, GpuEvent::CannotBurst { container: b }]
    );
    assert_eq!(["a", "b"].map(|workload| harness.usage_of(workload).cannot_burst), [false, true]);
}

#[tokio::test]
async fn a_process_that_sends_too_much_is_disconnected() {
    let harness = Harness::healthy().await;
    harness.machine().spawn_client(1, "a", 600);
    for flood in ["active\n".repeat(1000), "x".repeat(7000)] {
        let mut process = harness.connect(1);
        let write = async { while process.write_all(flood.as_bytes()).await.is_ok() {} };
        timeout(Duration::from_secs(30), write).await.expect("the connection stayed open");
    }
}
