use placement_trials::simulation::run;

#[test]
fn twelve_thousand_pods_get_the_gpus_planned_for_them() {
    let counts = run(1, 12_000, true).unwrap();
    assert!(counts.admitted >= 10_000, "{counts:?}");
    let disturbances = [counts.deleted, counts.preempted, counts.restarts, counts.cordons, counts.reservations];
    assert!(disturbances.iter().all(|count| *count >= 50), "{counts:?}");
}

#[test]
fn without_the_bind_rule_pods_get_the_wrong_gpu() {
    for seed in 1..=5 {
        let fault = run(seed, 12_000, false).unwrap_err().to_string();
        assert!(fault.contains("not as planned"), "seed {seed}: {fault}");
    }
}

#[test]
fn a_seed_gives_the_same_run() {
    assert_eq!(run(2, 300, true).unwrap(), run(2, 300, true).unwrap());
}

#[test]
#[ignore = "takes minutes"]
fn a_hundred_more_seeds_break_no_invariant() {
    for seed in 2..=101 {
        println!("seed {seed}: {:?}", run(seed, 10_000, true).unwrap_or_else(|fault| panic!("seed {seed}: {fault}")));
    }
}
