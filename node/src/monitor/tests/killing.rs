//! How a process is killed: without breaking its neighbours, once, and never in place of another.

use std::sync::Arc;

use gpushare_api::gpu::{Health, Mode};

use super::{
    Harness,
    fakes::{Action::*, Fake, MpsFailure},
};
use crate::{
    fixtures::{allocation, owner},
    monitor::{KillProtection, killer::Killer},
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
    assert!(killer.kill_containers(&[owner("a")].into()));
    assert_eq!(fake.machine().actions, [Kill(1), Kill(2)]);
    assert!(!killer.kill_containers(&[owner("a")].into()), "its last process is already dying");
}

#[tokio::test]
async fn the_keeper_is_told_of_clients_that_mps_did_not_log_and_one_that_it_does_not_hold_is_reported() {
    let mut harness = Harness::healthy().await;
    let mut is_waiting = harness.start_cuda(1, "a");
    harness.machine().spawn_client(2, "b", 600);
    harness.machine().keeper.as_mut().unwrap().held.clear();
    harness.poll().await;
    assert_eq!((is_waiting(), harness.machine().announced.clone()), (false, [1, 2].into()));
    assert_eq!(harness.status().kill_protection, Some(KillProtection::Holding { seconds: 5 }));
    harness.poll_for_seconds(5).await;
    assert_eq!(harness.status().kill_protection, Some(KillProtection::ClientNotHeld));
}
