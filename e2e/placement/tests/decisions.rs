//! What placement decides, case by case.

mod decisions {
    mod cluster_state;
    mod fitting;
    mod fixture;
    mod preemption;
    mod teams;
}
