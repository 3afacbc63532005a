//! What happens to the GPU's health and to its containers when MPS, the keeper or the hardware fails.

use gpushare_api::gpu::{Health, Mode, MpsState};

use super::{
    Harness,
    fakes::{Action::*, Machine, MpsFailure},
};
use crate::{
    fixtures::allocation,
    keeper::protocol::{DAEMON_EXITED, FATAL_GPU_ERROR, SERVER_EXITED},
    monitor::{GpuEvent, KillProtection},
};

/// Container `a` has a main process, 1, and a CUDA worker, 2. Container `b` has one process, 3, without CUDA.
async fn with_a_worker() -> Harness {
    let mut harness = Harness::healthy().await;
    harness.machine().spawn(1, "a");
    harness.machine().spawn_client(2, "a", 600);
    harness.machine().spawn(3, "b");
    harness.poll_for_seconds(3).await;
    harness
}

fn fault_of_a(cause: &str) -> GpuEvent {
    GpuEvent::Fault { cause: cause.into(), affected: vec![allocation("a", None).id] }
}

#[tokio::test]
async fn a_fatal_gpu_error_kills_the_containers_with_clients_and_the_gpu_recovers() {
    let mut harness = with_a_worker().await;
    harness.machine().fault();
    let conditions = harness.poll_for(&[Mode::Shared]).await.unwrap();
    assert_eq!(conditions.unhealthy.as_deref(), Some(FATAL_GPU_ERROR));
    assert_eq!(harness.machine().living(), [3]);
    let status = harness.status();
    assert_eq!((status.health, status.mps, status.broken), (Health::Faulted, MpsState::Fault, true));

    harness.poll_until(Health::Healthy).await;
    assert_eq!(harness.take_events(), [fault_of_a(FATAL_GPU_ERROR), GpuEvent::Recovered]);
    assert_eq!((harness.status().faults, harness.status().broken), (1, false));
}

#[tokio::test]
async fn no_health_check_runs_until_the_last_client_has_left_a_faulted_server() {
    let mut harness = with_a_worker().await;
    harness.machine().slow_to_exit.insert(2);
    harness.machine().fault();
    let checks = harness.machine().checks;
    harness.poll_for_seconds(10).await;
    assert_eq!(harness.status().health, Health::Faulted);
    assert_eq!(harness.machine().checks, checks);
    assert_eq!(harness.take_events(), [fault_of_a(FATAL_GPU_ERROR)]);

    harness.machine().exit(2);
    harness.poll_until(Health::Healthy).await;
}

#[tokio::test]
async fn a_faulted_servers_client_that_has_no_allocation_is_killed_alone() {
    let mut harness = Harness::healthy().await;
    harness.machine().spawn(1, "other");
    harness.machine().spawn_client(2, "other", 600);
    harness.machine().fault();
    harness.poll().await;
    assert_eq!(harness.machine().living(), [1]);
}

#[tokio::test]
async fn a_container_whose_worker_exited_in_a_fault_is_still_killed() {
    let mut harness = with_a_worker().await;
    harness.machine().fault();
    harness.machine().exit(2);
    harness.poll().await;
    assert_eq!(harness.machine().living(), [3]);
    assert_eq!(harness.take_events(), [fault_of_a("logged")]);
}

#[tokio::test]
async fn a_container_whose_worker_is_still_exiting_when_a_query_finds_its_fault_is_killed_and_told() {
    let mut harness = with_a_worker().await;
    harness.machine().exiting.insert(2);
    harness.poll().await;
    harness.machine().fault_by(2);
    harness.poll_until(Health::Faulted).await;
    assert_eq!(harness.machine().living(), [3]);
    assert_eq!(harness.take_events(), [fault_of_a(FATAL_GPU_ERROR)]);
}

#[tokio::test]
async fn a_new_worker_that_is_exiting_after_its_servers_death_has_its_container_killed_and_told() {
    let mut harness = with_a_starting_worker().await;
    harness.machine().spawn_client(2, "a", 600);
    harness.machine().server = None;
    harness.machine().fault();
    harness.machine().exiting.insert(2);
    harness.poll().await;
    assert!(!harness.machine().living().contains(&1));
    assert_eq!(harness.take_events(), [fault_of_a("logged")]);
}

/// Container `a` has a main process, 1, and a worker, 2, that has just been allowed to start CUDA.
async fn with_a_starting_worker() -> Harness {
    let mut harness = Harness::healthy().await;
    harness.machine().spawn(1, "a");
    let mut is_waiting = harness.start_cuda(2, "a");
    harness.poll().await;
    assert!(!is_waiting());
    harness
}

#[tokio::test]
async fn a_worker_that_got_its_context_and_died_of_a_fault_between_two_polls_has_its_container_killed_and_told() {
    for end in [Machine::exit, Machine::die] {
        let mut harness = with_a_starting_worker().await;
        harness.machine().spawn_client(2, "a", 600);
        harness.machine().fault();
        end(&mut harness.machine(), 2);
        harness.poll().await;
        assert_eq!(harness.machine().living(), [0; 0]);
        assert_eq!(harness.take_events(), [fault_of_a("logged")]);
    }
}

#[tokio::test]
async fn a_fault_spares_a_worker_that_has_not_connected_yet_and_a_container_whose_worker_left_before_it() {
    for has_left in [false, true] {
        let mut harness = with_a_starting_worker().await;
        if has_left {
            harness.machine().spawn_client(2, "a", 600);
            harness.machine().die(2);
            harness.poll().await;
        }
        let living = harness.machine().living();
        harness.machine().fault();
        harness.poll().await;
        assert_eq!(harness.machine().living(), living);
        assert_eq!(harness.take_events(), []);
    }
}

#[tokio::test]
async fn clients_of_a_server_that_died_without_a_log_line_are_found_and_killed() {
    let mut harness = with_a_worker().await;
    harness.machine().server = None;
    harness.poll_until(Health::Faulted).await;
    assert_eq!(harness.machine().living(), [3]);
    harness.poll_until(Health::Healthy).await;
    assert_eq!(harness.take_events(), [fault_of_a(SERVER_EXITED), GpuEvent::Recovered]);
}

#[tokio::test]
async fn after_the_keepers_death_its_clients_and_those_that_missed_the_daemon_are_killed() {
    let mut harness = with_a_worker().await;
    let keeper = harness.machine().keeper.take();
    harness.machine().mps_failure = MpsFailure::NoDaemon;
    harness.machine().server = None;
    harness.poll_for_seconds(3).await;
    assert_eq!(harness.machine().living(), [3]);
    assert_eq!(harness.take_events(), [fault_of_a(DAEMON_EXITED)]);
    assert!(matches!(harness.status().kill_protection, Some(KillProtection::NoKeeper(_))));

    harness.machine().keeper = keeper;
    harness.machine().mps_failure = MpsFailure::None;
    harness.poll_until(Health::Healthy).await;
    harness.machine().spawn_outside_mps(4, "b", 600);
    harness.poll().await;
    assert_eq!(harness.machine().living(), [0; 0]);
}

#[tokio::test]
async fn a_daemon_that_does_not_answer_kills_no_one_and_is_restarted_once_it_has_no_clients() {
    let mut harness = with_a_worker().await;
    harness.machine().mps_failure = MpsFailure::Errors;
    harness.poll_for_seconds(120).await;
    assert_eq!((harness.status().health, harness.status().broken), (Health::Faulted, false));
    assert_eq!(harness.machine().actions, []);

    harness.machine().exit(2);
    harness.poll_until(Health::Healthy).await;
    assert_eq!(harness.machine().actions, [RestartMps]);
    assert_eq!(harness.take_events(), []);
}

#[tokio::test]
async fn a_gpu_is_not_healthy_until_its_health_check_passes() {
    let mut harness = Harness::new(5);
    harness.machine().check_fails = true;
    harness.poll_for_seconds(10).await;
    let status = harness.status();
    assert_eq!((status.health, status.first_check_done, status.has_passed_check), (Health::Faulted, true, false));
    assert_eq!(status.message.unwrap(), "the health check failed: the kernel gave a wrong answer");

    harness.machine().check_fails = false;
    harness.poll_until(Health::Healthy).await;
}

#[tokio::test]
async fn a_lost_gpu_is_failed_until_nvml_can_read_it_again() {
    let mut harness = with_a_worker().await;
    harness.machine().gpu_is_lost = true;
    harness.poll_for_seconds(10).await;
    assert_eq!((harness.status().health, harness.status().faults), (Health::Failed, 1));

    harness.machine().gpu_is_lost = false;
    harness.poll_until(Health::Healthy).await;
    let failed = GpuEvent::Failed { reason: "NVML cannot read it: the GPU is lost".into() };
    assert_eq!(harness.take_events(), [failed, GpuEvent::Recovered]);
}

#[tokio::test]
async fn a_hardware_xid_takes_the_gpu_out_of_service_for_ten_seconds() {
    let mut harness = Harness::healthy().await;
    harness.monitor.on_xid(48);
    harness.poll_for_seconds(9).await;
    assert_eq!(harness.status().health, Health::Failed);
    harness.poll_for_seconds(2).await;
    assert_eq!(harness.status().health, Health::Healthy);
}

#[tokio::test]
async fn a_container_that_takes_the_whole_gpu_finds_no_mps_server_and_no_health_check_on_it() {
    let mut harness = Harness::new(5);
    harness.machine().allocations = vec![allocation("a", None)];
    assert_eq!(harness.poll_for(&[Mode::Whole]).await.unwrap().unhealthy, None);
    harness.poll_for_seconds(5).await;
    assert_eq!(harness.machine().actions, [ShutDownServer]);
    assert_eq!(harness.machine().checks, 0);
}

#[tokio::test]
async fn a_gpu_that_another_program_hands_out_is_left_alone() {
    let mut harness = Harness::new(5);
    harness.machine().allocations.clear();
    harness.machine().managed_elsewhere = true;
    harness.poll_for_seconds(5).await;
    assert_eq!(harness.machine().checks, 0);
    assert_eq!((harness.status().first_check_done, harness.status().kill_protection), (true, None));
}

#[tokio::test]
async fn a_daemon_that_never_answers_again_is_restarted_in_spite_of_its_clients() {
    let mut harness = with_a_worker().await;
    harness.machine().mps_failure = MpsFailure::Errors;
    harness.poll_for_seconds(125).await;
    harness.poll_until(Health::Healthy).await;
    assert_eq!(harness.machine().actions, [RestartMps, Kill(1), Kill(2)]);
}

#[tokio::test]
async fn a_process_waits_to_start_cuda_while_mps_is_down_instead_of_running_without_it() {
    let mut harness = Harness::healthy().await;
    let keeper = harness.machine().keeper.take();
    let mut is_waiting = harness.start_cuda(1, "a");
    harness.poll_for_seconds(3).await;
    assert!(is_waiting());
    harness.machine().keeper = keeper;
    harness.poll().await;
    assert!(!is_waiting());
}

#[tokio::test]
async fn a_fault_is_recent_for_an_hour() {
    let mut harness = with_a_worker().await;
    harness.machine().fault();
    harness.poll_for_seconds(3599).await;
    assert_eq!(harness.status().recent_faults, 1);
    harness.poll_for_seconds(2).await;
    assert_eq!((harness.status().recent_faults, harness.status().faults), (0, 1));
}
