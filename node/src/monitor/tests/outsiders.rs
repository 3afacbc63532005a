//! Processes with a newer `libcuda` than the driver's, and processes whose mounts were deleted.

use gpushare_api::gpu::{Health, Mode};

use super::{
    Harness,
    fakes::{Action::Kill, MpsFailure},
};
use crate::{fixtures::allocation, monitor::GpuEvent, pipe_dirs::PipeMount};

fn newer_libcuda(workload: &str, killed: bool) -> GpuEvent {
    GpuEvent::NewerLibcuda { container: allocation(workload, None).id, version: "595.45.04".into(), killed }
}

#[tokio::test]
async fn the_process_that_hangs_the_daemon_is_killed_and_no_other_whatever_the_keeper_knows() {
    for connected in [vec![], vec![1, 2]] {
        let mut harness = Harness::healthy().await;
        {
            let mut machine = harness.machine();
            machine.spawn(1, "a");
            machine.spawn(2, "b");
            machine.spawn_outside_mps(3, "b", 600);
            machine.spawn(4, "not on this GPU");
            machine.spawn(5, "b");
            machine.with_newer_libcuda = [1, 3, 4, 5].into();
            machine.mps_failure = MpsFailure::HungBy(1);
            machine.keeper.as_mut().unwrap().connected = connected;
        }
        harness.poll_for_seconds(4).await;
        assert_eq!(harness.machine().actions, [Kill(1)]);
        assert_eq!(harness.take_events(), [newer_libcuda("b", false), newer_libcuda("a", true)]);
        assert_eq!((harness.status().health, harness.status().faults), (Health::Healthy, 0));
    }
}

#[tokio::test]
async fn one_slow_query_kills_no_process_that_has_only_loaded_a_newer_libcuda() {
    let mut harness = Harness::healthy().await;
    harness.machine().spawn(1, "a");
    harness.machine().with_newer_libcuda.insert(1);
    harness.machine().spawn(9, "not on this GPU");
    harness.machine().mps_failure = MpsFailure::HungBy(9);
    harness.poll_for(&[Mode::Shared]).await;
    harness.machine().exit(9);
    harness.poll_for_seconds(3).await;
    assert_eq!(harness.machine().actions, []);
}

#[tokio::test]
async fn a_process_with_a_newer_libcuda_is_not_taken_for_one_that_missed_the_daemon() {
    let mut harness = Harness::healthy().await;
    harness.machine().spawn_client(1, "a", 600);
    harness.poll().await;
    harness.machine().fault();
    harness.poll_for_seconds(3).await;
    harness.machine().spawn_outside_mps(2, "b", 600);
    harness.machine().with_newer_libcuda.insert(2);
    harness.poll_for_seconds(3).await;
    assert_eq!(harness.machine().living(), [2]);
}

#[tokio::test]
async fn a_container_whose_pipe_directory_was_deleted_is_killed_when_it_starts_cuda() {
    let mut harness = Harness::healthy().await;
    harness.machine().spawn(1, "a");
    harness.machine().spawn_outside_mps(2, "a", 600);
    harness.machine().pipe_mounts.insert(2, PipeMount::Deleted);
    harness.poll().await;
    assert_eq!(harness.machine().actions, [Kill(1), Kill(2)]);
    assert_eq!(harness.take_events(), [GpuEvent::MountsDeleted { container: allocation("a", None).id }]);
}
