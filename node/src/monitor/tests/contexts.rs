//! Every container is sure of an MPS context, and a container is limited only for another's sake.

use super::Harness;
use crate::{fixtures::allocation, monitor::GpuEvent};

/// Container `a` makes this many contexts. Its PIDs count down from 100, so that the newest has the lowest.
async fn with_contexts(count: u32) -> Harness {
    let mut harness = Harness::healthy().await;
    harness.machine().allocations.truncate(1);
    for pid in (101 - count..=100).rev() {
        harness.machine().spawn_client(pid, "a", 50);
        harness.poll().await;
    }
    harness
}

#[tokio::test]
async fn a_container_alone_may_take_every_context_and_gives_its_newest_to_newcomers() {
    let mut harness = with_contexts(48).await;
    let mut is_waiting = harness.start_cuda(200, "a");
    harness.poll().await;
    assert_eq!((is_waiting(), harness.take_events()), (false, vec![]));

    harness.machine().allocations.extend([allocation("b", Some(1)), allocation("c", Some(1))]);
    let mut newcomer_waits = harness.start_cuda(300, "b");
    harness.poll().await;
    assert!(newcomer_waits());
    harness.poll_for_seconds(3).await;
    assert!(!newcomer_waits());
    assert_eq!(harness.machine().living(), Vec::from_iter((55..=100).chain([200, 300])));
    assert_eq!(
        harness.take_events(),
        [GpuEvent::TooManyContexts { container: allocation("a", None).id, contexts: 48 }]
    );
}

#[tokio::test]
async fn a_process_waits_for_the_last_context_while_its_owner_exits_and_no_one_is_killed_for_it() {
    let mut harness = with_contexts(47).await;
    harness.machine().allocations.push(allocation("b", Some(1)));
    harness.machine().spawn_client(1, "b", 50);
    harness.poll().await;
    harness.machine().exiting.insert(1);
    let mut is_waiting = harness.start_cuda(2, "b");
    harness.poll_for_seconds(3).await;
    assert!(is_waiting());
    harness.machine().die(1);
    harness.poll().await;
    assert_eq!((is_waiting(), harness.machine().actions.clone()), (false, vec![]));
}

#[tokio::test]
async fn the_container_with_the_most_contexts_gives_way_even_if_anothers_are_newer() {
    let mut harness = with_contexts(45).await;
    harness.machine().allocations.push(allocation("b", Some(1)));
    (1..=3).for_each(|pid| harness.machine().spawn_client(pid, "b", 50));
    harness.machine().allocations.push(allocation("c", Some(1)));
    harness.poll_for_seconds(3).await;
    assert_eq!(harness.machine().living(), Vec::from_iter((1..=3).chain(57..=100)));
}

#[tokio::test]
async fn a_burst_of_processes_never_takes_the_context_that_is_kept_for_a_neighbour() {
    let mut harness = Harness::healthy().await;
    let mut waiting: Vec<_> = (1..=60).map(|pid| (pid, harness.start_cuda(pid, "a"))).collect();
    harness.poll().await;
    let started: Vec<_> = waiting.extract_if(.., |(_, is_waiting)| !is_waiting()).map(|(pid, _)| pid).collect();
    assert_eq!(started, Vec::from_iter(1..=47));
    started.iter().for_each(|pid| harness.machine().spawn_client(*pid, "a", 50));
    harness.poll().await;
    assert_eq!(harness.machine().living(), started);
}

#[tokio::test]
async fn processes_that_start_cuda_and_make_no_context_are_only_delayed() {
    let mut harness = Harness::healthy().await;
    let mut waiting: Vec<_> = (1..=60).map(|pid| harness.start_cuda(pid, "a")).collect();
    harness.poll_for_seconds(11).await;
    assert!(!waiting.iter_mut().any(|is_waiting| is_waiting()));
    assert_eq!(harness.machine().actions, []);
}

#[tokio::test]
async fn a_modest_containers_second_process_gets_a_context_from_the_greedy_one() {
    let mut harness = with_contexts(46).await;
    harness.machine().allocations.extend([allocation("b", Some(1)), allocation("c", Some(1))]);
    harness.machine().spawn_client(1, "b", 50);
    let mut is_waiting = harness.start_cuda(2, "b");
    harness.poll_for_seconds(3).await;
    assert!(!is_waiting());
    assert_eq!(harness.machine().living(), Vec::from_iter((1..=2).chain(56..=100)));
    assert_eq!(
        harness.take_events(),
        [GpuEvent::TooManyContexts { container: allocation("a", None).id, contexts: 46 }]
    );
}
