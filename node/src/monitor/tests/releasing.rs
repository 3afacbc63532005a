//! Who waits for the memory of a process that is going away, and for how long.

use gpushare_api::gpu::Mode;

use super::{Harness, fakes::Machine};
use crate::{fixtures::allocation, monitor::start_gate::Waiter};

async fn must_wait(harness: &mut Harness, waiter: &mut Waiter) -> bool {
    waiter.blocker(harness.poll_for(&[Mode::Shared]).await.unwrap()).is_some()
}

/// Its description, the number of polls that see it, and what begins it.
type Stage = (&'static str, u32, fn(&mut Machine));

/// From the SIGKILL of process 1 to the end of its memory.
const STAGES_OF_AN_EXIT: [Stage; 4] = [
    ("Linux frees its host memory", 20, |machine| machine.exiting.extend([1])),
    ("the keeper has not noticed its death", 1, |machine| {
        machine.has_children.insert(1);
        machine.exit(1);
    }),
    ("the keeper holds its descriptors", 10, |machine| machine.keeper.as_mut().unwrap().draining.push(1)),
    ("the driver frees its memory", 3, |machine| machine.keeper.as_mut().unwrap().draining.clear()),
];

#[tokio::test]
async fn a_container_waits_through_every_stage_of_a_deleted_workloads_exit() {
    // A monitor that has started during the exit does not know whose the process was.
    for has_seen_it_alive in [true, false] {
        let mut harness = Harness::healthy().await;
        harness.machine().spawn_client(1, "deleted", 9000);
        let mut first = Waiter::new(Mode::Shared);
        if has_seen_it_alive {
            assert!(must_wait(&mut harness, &mut first).await);
        }
        for (stage, polls, enter) in STAGES_OF_AN_EXIT {
            enter(&mut harness.machine());
            for _ in 0..polls {
                let conditions = harness.poll_for(&[Mode::Shared]).await.unwrap();
                assert!(first.blocker(conditions.clone()).is_some(), "{stage}");
                assert!(Waiter::new(Mode::Shared).blocker(conditions).is_some(), "one that asks only now, as {stage}");
                assert_eq!((harness.take_events(), harness.status().external_mib), (vec![], 0), "{stage}");
            }
        }
        harness.machine().release(1);
        assert!(!must_wait(&mut harness, &mut first).await);
    }
}

#[tokio::test]
async fn memory_that_an_exit_has_not_freed_in_a_minute_is_left_out_of_placement() {
    for (stage, _, enter) in &STAGES_OF_AN_EXIT[..2] {
        let mut harness = Harness::healthy().await;
        harness.machine().spawn_client(1, "deleted", 9000);
        harness.poll().await;
        enter(&mut harness.machine());
        harness.poll_for_seconds(59).await;
        assert_eq!(harness.status().external_mib, 0, "{stage}");
        harness.poll_for_seconds(7).await;
        assert!(harness.status().external_mib > 0, "{stage}");
    }
}

#[tokio::test]
async fn a_whole_gpu_is_given_after_a_minute_although_a_killed_process_hangs_or_the_keeper_is_down() {
    let troubles: [fn(&mut Machine); 2] = [
        |machine| {
            machine.on_gpu[0].used_mib = 5000;
            machine.slow_to_exit.insert(1);
        },
        |machine| {
            machine.die(1);
            machine.keeper = None;
        },
    ];
    for trouble in troubles {
        let mut harness = Harness::healthy().await;
        harness.machine().spawn_client(1, "a", 3000);
        harness.poll().await;
        trouble(&mut harness.machine());
        harness.poll().await;
        harness.machine().allocations = vec![allocation("whole", None)];
        let mut waiter = Waiter::new(Mode::Whole);
        harness.poll_for_seconds(58).await;
        assert!(must_wait(&mut harness, &mut waiter).await);
        harness.poll_for_seconds(5).await;
        assert!(!must_wait(&mut harness, &mut waiter).await);
    }
}

#[tokio::test]
async fn a_process_waits_through_every_stage_of_its_predecessors_exit() {
    let mut harness = Harness::healthy().await;
    harness.machine().allocations[1].memory_gib = Some(10);
    harness.machine().spawn_client(1, "a", 3000);
    harness.poll().await;
    let mut is_waiting = harness.start_cuda(2, "a");
    for (stage, polls, enter) in STAGES_OF_AN_EXIT {
        enter(&mut harness.machine());
        for _ in 0..polls {
            harness.poll().await;
            assert!(is_waiting(), "{stage}");
        }
    }
    harness.machine().release(1);
    harness.poll().await;
    assert!(!is_waiting());
}

#[tokio::test]
async fn memory_that_forked_children_keep_is_their_containers_until_its_workload_is_deleted() {
    let mut harness = Harness::healthy().await;
    // Its whole life passes between two polls.
    let _parent = harness.start_cuda(1, "a");
    harness.poll().await;
    harness.machine().spawn_client(1, "a", 3000);
    harness.machine().has_children.insert(1);
    harness.machine().exit(1);
    harness.poll_for_seconds(3).await;
    assert_eq!(harness.status().usage[&allocation("a", None).id].used_mib, 3000);
    assert!(!must_wait(&mut harness, &mut Waiter::new(Mode::Whole)).await);

    harness.machine().allocations[0] = allocation("successor", Some(11));
    assert!(must_wait(&mut harness, &mut Waiter::new(Mode::Shared)).await);
}

#[tokio::test]
async fn no_one_waits_long_for_a_process_that_has_outlived_its_container() {
    let mut harness = Harness::healthy().await;
    harness.machine().spawn_outside_mps(1, "deleted", 9000);
    harness.poll().await;
    harness.machine().processes.insert(1, None);
    harness.poll_for_seconds(6).await;
    assert!(!must_wait(&mut harness, &mut Waiter::new(Mode::Shared)).await);
    assert!(harness.status().external_mib > 0);
}

#[tokio::test]
async fn a_container_waits_for_the_memory_of_a_deleted_workload_only_if_it_may_need_it() {
    for (leftover_mib, waits) in [(8000, false), (9000, true)] {
        let mut harness = Harness::healthy().await;
        harness.machine().spawn_client(1, "deleted", leftover_mib);
        let mut waiter = Waiter::new(Mode::Shared);
        assert_eq!(must_wait(&mut harness, &mut waiter).await, waits);

        harness.machine().exit(1);
        assert!(!must_wait(&mut harness, &mut waiter).await);
    }
}

#[tokio::test]
async fn a_process_waits_for_its_containers_held_memory_only_if_a_neighbour_may_need_it() {
    for (neighbours_gib, waits) in [(4, false), (10, true)] {
        let mut harness = Harness::healthy().await;
        harness.machine().allocations[1].memory_gib = Some(neighbours_gib);
        // Its whole life passes between two polls.
        let _first = harness.start_cuda(1, "a");
        harness.poll().await;
        harness.machine().spawn_client(1, "a", 3000);
        harness.machine().die(1);

        let (mut own_waits, mut neighbour_waits) = (harness.start_cuda(2, "a"), harness.start_cuda(3, "b"));
        harness.poll_for_seconds(20).await;
        assert_eq!((own_waits(), neighbour_waits()), (waits, false));
        harness.machine().release(1);
        harness.poll().await;
        assert!(!own_waits());
        assert_eq!((harness.take_events(), harness.status().external_mib), (vec![], 0));
    }
}
