//! A workload that keeps faulting the GPU, beside others that are restarted whenever they are killed.

use std::collections::BTreeMap;

use gpushare_api::gpu::{Health, Mode};

use super::{Harness, fakes::MpsFailure};
use crate::{fixtures::allocation, monitor::GpuEvent, pipe_dirs::PipeMount, state_dir::SHARED_DAEMON};

const WORKLOADS: [&str; 4] = ["a", "b", "c", "culprit"];

struct Node {
    harness: Harness,
    /// Each workload's process, and how often it has been started.
    runs: BTreeMap<&'static str, (u32, u32)>,
    second: u32,
    mount: Option<PipeMount>,
}

impl Node {
    async fn new() -> Self {
        let harness = Harness::healthy().await;
        harness.machine().allocations = WORKLOADS.map(|workload| allocation(workload, Some(2))).into();
        Self { harness, runs: BTreeMap::new(), second: 0, mount: None }
    }

    /// Dead workloads start every 4 s, and the culprit faults 2 s later. Returns the most that were down at once,
    /// the culprit aside.
    async fn run(&mut self, seconds: u32, culprit_faults: bool) -> usize {
        let mut most_down = 0;
        for _ in 0..seconds {
            self.harness.poll_for_seconds(1).await;
            self.second += 1;
            let mut machine = self.harness.machine();
            let is_down =
                |workload: &&str| self.runs.get(workload).is_none_or(|(pid, _)| !machine.living().contains(pid));
            let down: Vec<_> = WORKLOADS.into_iter().filter(is_down).collect();
            most_down = most_down.max(down.iter().filter(|workload| **workload != "culprit").count());
            if self.second % 4 == 2 && culprit_faults && !down.contains(&"culprit") {
                machine.fault_by(self.runs["culprit"].0);
            }
            for (offset, workload) in (0..).zip(down).filter(|_| self.second.is_multiple_of(4)) {
                let run = self.runs.entry(workload).or_default();
                *run = (1000 + 10 * self.second + offset, run.1 + 1);
                machine.pipe_mounts.extend(self.mount.map(|mount| (run.0, mount)));
                machine.spawn_client(run.0, workload, 600);
            }
        }
        most_down
    }

    fn restarts_of_the_others(&self) -> [u32; 3] {
        ["a", "b", "c"].map(|workload| self.runs[workload].1 - 1)
    }

    fn named(&self) -> Vec<GpuEvent> {
        self.harness.take_events().into_iter().filter(|event| matches!(event, GpuEvent::Quarantined { .. })).collect()
    }

    fn shared_clients(&self) -> usize {
        self.harness.machine().server.as_ref().unwrap().clients.len()
    }
}

#[tokio::test]
async fn the_culprit_is_named_and_the_others_rejoin_one_at_a_time_after_three_restarts() {
    let mut node = Node::new().await;
    node.run(13, true).await;
    assert_eq!(
        (node.harness.status().quarantine.is_searching, node.harness.status().quarantine.apart.len()),
        (true, 4)
    );
    assert_eq!(node.run(200, true).await, 1);

    let culprit = allocation("culprit", None).id;
    assert_eq!(node.named(), [GpuEvent::Quarantined { containers: vec![culprit.clone()], is_replacement: false }]);
    assert_eq!((node.restarts_of_the_others(), node.shared_clients()), ([3; 3], 3));
    let status = node.harness.status();
    assert_eq!((status.health, status.faults, status.quarantine.is_searching), (Health::Healthy, 2, false));
    assert_eq!((status.quarantine.causes, status.quarantine.apart), ([culprit.clone()].into(), [culprit].into()));
    assert_eq!(node.harness.machine().extra_servers.len(), 1);
}

#[tokio::test]
async fn a_new_monitor_carries_on_at_any_moment_of_the_search() {
    for second in 12..30 {
        let mut node = Node::new().await;
        node.run(second, true).await;
        node.harness = Harness::on(node.harness.fake.clone(), 5);
        node.run(60, true).await;
        assert_eq!(
            (node.named().len(), node.restarts_of_the_others(), node.shared_clients()),
            (1, [3; 3], 3),
            "{second}"
        );
    }
}

#[tokio::test]
async fn without_a_third_fault_all_rejoin_but_a_container_that_would_not_restart() {
    let mut node = Node::new().await;
    node.run(13, true).await;
    node.harness.machine().allocations[0].restarts = false;
    assert_eq!(node.run(400, false).await, 1);
    assert_eq!((node.named(), node.restarts_of_the_others(), node.shared_clients()), (vec![], [2, 3, 3], 3));
}

#[tokio::test]
async fn under_a_keeper_or_with_pods_of_the_first_release_faults_are_only_reported() {
    for keeper_is_old in [true, false] {
        let mut node = Node::new().await;
        if keeper_is_old {
            node.harness.machine().keeper.as_mut().unwrap().extra_daemons = None;
        } else {
            node.mount = Some(PipeMount::ClientFolder);
        }
        node.run(11, true).await;
        let suspects = WORKLOADS.map(|workload| allocation(workload, None).id).into();
        assert!(node.harness.take_events().contains(&GpuEvent::FaultsRepeated { suspects, separated: false }));
        node.run(60, true).await;
        let quarantine = node.harness.status().quarantine;
        assert_eq!((node.named(), quarantine.is_searching, quarantine.apart.len()), (vec![], true, 0));
        assert!(node.harness.machine().pipe_dirs.values().all(|daemon| *daemon == SHARED_DAEMON));
    }
}

#[tokio::test]
async fn a_replacement_from_elsewhere_starts_cuda_only_once_its_own_daemon_is_up_and_is_capped_there() {
    let mut harness = Harness::healthy().await;
    harness.machine().allocations.push(crate::allocation::Allocation { quarantined: true, ..allocation("c", Some(2)) });
    let mut is_waiting = harness.start_cuda(1, "c");
    while is_waiting() {
        harness.poll().await;
    }
    harness.machine().spawn_client(1, "c", 600);
    assert_eq!(harness.machine().extra_servers[&1].clients, [1]);
    harness.poll().await;
    harness.machine().on_gpu[0].used_mib = 3000;
    harness.poll().await;
    assert_eq!(harness.machine().actions[0], super::fakes::Action::TerminateClient(1));
}

#[tokio::test]
async fn a_fault_that_a_slow_query_shows_again_counts_once() {
    let mut harness = Harness::healthy().await;
    harness.machine().spawn_client(1, "a", 600);
    harness.machine().slow_to_exit.insert(1);
    harness.poll().await;
    harness.machine().fault_by(1);
    harness.poll_for(&[Mode::Shared]).await;
    harness.machine().spawn(9, "not on this GPU");
    harness.machine().mps_failure = MpsFailure::HungBy(9);
    harness.poll().await;
    harness.machine().exit(9);
    harness.poll_for_seconds(2).await;
    assert_eq!((harness.status().faults, harness.status().quarantine.is_searching), (1, false));
}

#[tokio::test]
async fn a_quarantine_outlasts_an_emptied_state_folder_and_a_whole_gpu_container() {
    let mut node = Node::new().await;
    node.run(60, true).await;
    node.harness.machine().quarantine_record.clear();
    node.run(1, false).await;
    node.harness = Harness::on(node.harness.fake.clone(), 5);
    node.run(1, false).await;
    let quarantine = node.harness.status().quarantine;
    assert_eq!(quarantine.causes, [allocation("culprit", None).id].into());

    let living = node.harness.machine().living();
    living.into_iter().for_each(|pid| node.harness.machine().exit(pid));
    node.harness.machine().allocations = vec![allocation("whole", None)];
    node.harness.poll_for_seconds(1).await;
    assert_eq!((quarantine.templates.len(), node.harness.status().quarantine.templates), (1, quarantine.templates));
}
