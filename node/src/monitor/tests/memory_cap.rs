//! Which processes the memory cap kills, and what it reports.

use super::{Harness, fakes::Action::*};
use crate::{
    fixtures::allocation,
    monitor::{ContainerUsage, GpuEvent},
};

#[tokio::test]
async fn a_container_over_its_share_loses_its_largest_process_and_gets_an_event() {
    let mut harness = Harness::healthy().await;
    for (pid, workload, mib) in [(1, "a", 1000), (2, "a", 3000), (3, "a", 1000), (4, "b", 4096)] {
        harness.machine().spawn_client(pid, workload, mib);
    }
    harness.poll_for_seconds(2).await;

    assert_eq!(harness.machine().living(), [1, 3, 4]);
    let container = allocation("a", None).id;
    let ContainerUsage { used_mib, peak_mib, processes, outside_mps, kills, .. } = harness.status().usage[&container];
    assert_eq!((used_mib, peak_mib, processes, outside_mps, kills), (2000, 5000, 2, 0, 1));
    let event = GpuEvent::ProcessesKilled { container, used_mib: 5000, limit_mib: 4096, killed: 1, processes: 3 };
    assert_eq!(harness.take_events(), [event]);
}

#[tokio::test]
async fn the_cap_holds_while_the_keeper_is_down() {
    let mut harness = Harness::healthy().await;
    harness.machine().spawn_client(1, "a", 5000);
    harness.machine().keeper = None;
    harness.poll().await;
    assert_eq!(harness.machine().actions, [TerminateClient(1), Kill(1)]);
}

#[tokio::test]
async fn a_process_outside_mps_is_reported_once_and_is_capped_too() {
    let mut harness = Harness::healthy().await;
    harness.machine().spawn_outside_mps(1, "a", 1000);
    harness.poll_for_seconds(5).await;
    assert_eq!(harness.take_events(), [GpuEvent::ProcessOutsideMps { container: allocation("a", None).id }]);
    assert_eq!(harness.machine().actions, []);

    harness.machine().on_gpu[0].used_mib = 5000;
    harness.poll().await;
    assert_eq!(harness.machine().actions, [Kill(1)]);
}

#[tokio::test]
async fn a_container_is_killed_when_a_dead_workers_children_keep_it_over_its_share() {
    let mut harness = Harness::healthy().await;
    harness.machine().spawn_client(1, "a", 5000);
    harness.machine().has_children.insert(1);
    harness.machine().spawn(2, "a");
    harness.machine().spawn_client(3, "b", 1000);
    harness.poll_for_seconds(1).await;
    assert_eq!(harness.machine().living(), [2, 3], "the driver gets time to free the memory");
    harness.take_events();

    harness.poll_for_seconds(3).await;
    assert_eq!(harness.machine().living(), [3]);
    let container = allocation("a", None).id;
    assert_eq!(harness.take_events(), [GpuEvent::ContainerKilled { container, used_mib: 5000, limit_mib: 4096 }]);
}

#[tokio::test]
async fn a_whole_gpu_and_a_process_in_no_container_have_no_cap() {
    let mut harness = Harness::healthy().await;
    harness.machine().allocations = vec![allocation("a", None)];
    harness.machine().spawn_outside_mps(1, "a", 9000);
    harness.machine().spawn_outside_mps(2, "a", 6000);
    harness.machine().processes.insert(2, None);
    harness.poll_for_seconds(5).await;
    assert_eq!((harness.take_events(), harness.machine().living()), (vec![], vec![1, 2]));
    assert_eq!(harness.status().usage[&allocation("a", None).id].used_mib, 9000);
}

#[tokio::test]
async fn held_memory_gets_no_one_killed() {
    let mut harness = Harness::healthy().await;
    for pid in 1..5 {
        harness.machine().spawn_client(pid, "a", 3000);
        harness.poll_for_seconds(3).await;
        harness.machine().die(pid);
    }
    assert_eq!(harness.machine().actions, []);
}

#[tokio::test]
async fn a_container_that_keeps_overrunning_is_stopped_and_then_at_its_first_overrun() {
    let mut harness = Harness::healthy().await;
    harness.machine().allocations[1].memory_gib = Some(11);
    let (container, victims) = (allocation("a", None).id, vec![allocation("b", None).id]);
    for expected_overruns in [9, 1] {
        harness.machine().spawn(1, "a");
        harness.machine().spawn_client(2, "a", 3000);
        let mut overruns = 0;
        while harness.machine().living().contains(&1) {
            overruns += 1;
            harness.machine().spawn_client(2 + overruns, "a", 3000);
            harness.poll_for_seconds(1).await;
        }
        assert_eq!((overruns, harness.machine().living()), (expected_overruns, vec![]));
        let stopped = GpuEvent::ContainerStopped { container: container.clone(), used_mib: 6000, limit_mib: 4096 };
        assert!(
            harness
                .take_events()
                .ends_with(&[stopped, GpuEvent::MemoryTaken { victims: victims.clone(), external_mib: None }])
        );
        harness.poll_for_seconds(300).await;
    }
}

#[tokio::test]
async fn neither_one_burst_of_overruns_nor_rare_ones_stop_a_container() {
    for seconds_apart in [1, 61] {
        let mut harness = Harness::healthy().await;
        harness.machine().spawn(1, "a");
        for pid in 2..8 {
            harness.machine().spawn_client(pid, "a", 5000);
            harness.poll_for_seconds(seconds_apart).await;
        }
        assert_eq!(harness.machine().living(), [1]);
    }
}

#[tokio::test]
async fn memory_outside_every_allocation_is_reported_once_it_has_lasted() {
    let mut harness = Harness::healthy().await;
    harness.poll_for_seconds(5).await;
    harness.machine().spawn_client(1, "a", 1000);
    harness.machine().spawn_outside_mps(2, "a", 14400);
    harness.machine().processes.insert(2, None);
    harness.poll_for_seconds(2).await;
    assert_eq!(harness.status().external_mib, 0);
    harness.poll_for_seconds(10).await;
    assert_eq!((harness.status().external_mib, harness.status().info.gib_lost_to(14080)), (14080, 13));
    let victims = ["a", "b"].map(|workload| allocation(workload, None).id).into();
    assert_eq!(harness.take_events(), [GpuEvent::MemoryTaken { victims, external_mib: Some(14080) }]);

    harness.machine().exit(2);
    harness.poll().await;
    assert_eq!(harness.status().external_mib, 0);
}

#[tokio::test]
async fn under_a_new_monitor_a_process_waits_for_held_memory_whose_container_is_unknown() {
    let mut harness = Harness::healthy().await;
    harness.machine().allocations[1].memory_gib = Some(11);
    harness.machine().spawn_client(1, "a", 4000);
    harness.machine().die(1);
    harness = Harness::on(harness.fake.clone(), 5);
    let mut is_waiting = harness.start_cuda(2, "a");
    harness.poll_for_seconds(3).await;
    assert!(is_waiting());
    harness.machine().release(1);
    harness.poll().await;
    assert!(!is_waiting());
}
