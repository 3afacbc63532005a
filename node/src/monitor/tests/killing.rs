//! How a process is killed: without breaking its neighbours, once, and never in place of another.

use std::sync::Arc;

use gpushare_api::gpu::{Health, Mode};

use super::{
    Harness,
    fakes::{Action::*, Fake, MpsFailure},
};
use crate::{
    fixtures::{allocation, owner},
    monitor::killer::Killer,
    process::ProcessTable,
};

/// Process 1 is over its share, and process 2 is its neighbour.
fn overrun(harness: &Harness) {
    let mut machine = harness.machine();
    machine.spawn_client(1, "a", 5000);
    machine.spawn_client(2, "b", 1000);
}

async fn assert_only_the_neighbour_runs(harness: &mut Harness) {
    harness.poll_for_seconds(5).await;
    assert_eq!(harness.machine().living(), [2]);
    assert_eq!((harness.status().health, harness.status().faults), (Health::Healthy, 0));
}

#[tokio::test]
async fn a_clients_work_is_stopped_before_it_is_killed_and_its_memory_is_released_early() {
    let mut harness = Harness::healthy().await;
    overrun(&harness);
    assert_only_the_neighbour_runs(&mut harness).await;
    assert_eq!(harness.machine().actions, [TerminateClient(1), Kill(1), ReleaseEarly(1)]);
}

#[tokio::test]
async fn with_the_hold_turned_off_stopping_its_work_protects_the_neighbour() {
    let mut harness = Harness::new(0);
    harness.poll_until(Health::Healthy).await;
    overrun(&harness);
    harness.machine().keeper.as_mut().unwrap().held.clear();
    assert_only_the_neighbour_runs(&mut harness).await;
    assert_eq!(harness.machine().actions, [TerminateClient(1), Kill(1)]);
}

#[tokio::test]
async fn a_client_that_mps_cannot_stop_is_killed_and_held_for_the_full_time() {
    for failure in [MpsFailure::Errors, MpsFailure::TerminateHangs] {
        let mut harness = Harness::healthy().await;
        overrun(&harness);
        harness.machine().mps_failure = failure;
        harness.poll().await;
        assert_eq!(harness.machine().actions, [Kill(1)]);
        harness.machine().mps_failure = MpsFailure::None;
        assert_only_the_neighbour_runs(&mut harness).await;
    }
}

#[tokio::test]
async fn a_process_that_is_slow_to_exit_does_not_cost_its_container_another() {
    let mut harness = Harness::healthy().await;
    harness.machine().spawn_client(1, "a", 3000);
    harness.machine().spawn_client(2, "a", 3000);
    harness.machine().slow_to_exit.insert(2);
    harness.poll_for_seconds(1).await;
    assert_eq!(harness.machine().actions, [TerminateClient(2), Kill(2), ReleaseEarly(2)]);
    assert_eq!(harness.poll_for(&[Mode::Shared]).await.unwrap().releasing, [2].into());
    assert_eq!(harness.status().usage[&allocation("a", None).id].kills, 1);
}

#[tokio::test]
async fn a_process_that_reuses_a_dead_clients_pid_is_not_killed_for_its_memory() {
    let mut harness = Harness::healthy().await;
    harness.machine().spawn_outside_mps(1, "b", 5000);
    harness.machine().keeper.as_mut().unwrap().draining.push(1);
    harness.poll_for_seconds(5).await;
    assert_eq!(harness.machine().actions, []);
    assert_eq!(harness.status().usage[&allocation("b", None).id].used_mib, 0);
}

#[test]
fn a_pid_that_is_reused_after_it_was_opened_is_not_killed() {
    let fake = Fake::default();
    fake.machine().spawn(1, "a");
    let opened = fake.open(1).unwrap();
    fake.machine().spawn(1, "b");
    let mut killer = Killer::new(Arc::new(fake.clone()));
    killer.kill(opened);
    assert!(!killer.is_dying(1));
    assert_eq!(fake.machine().living(), [1]);
}

#[test]
fn killing_a_container_kills_all_of_its_processes_and_no_others() {
    let fake = Fake::default();
    for (pid, workload) in [(1, "a"), (2, "a"), (3, "b"), (4, "a")] {
        fake.machine().spawn(pid, workload);
    }
    fake.machine().processes.get_mut(&4).unwrap().as_mut().unwrap().container_id = "sidecar".into();
    fake.machine().processes.insert(5, None);
    fake.machine().slow_to_exit.insert(2);
    let mut killer = Killer::new(Arc::new(fake.clone()));
    assert!(killer.kill_container(&owner("a")));
    assert_eq!(fake.machine().actions, [Kill(1), Kill(2)]);
    assert!(!killer.kill_container(&owner("a")), "its last process is already dying");
}
