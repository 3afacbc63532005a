//! The plans of `kubectl gpushare defrag`: on random clusters, and case by case.

mod defrag {
    mod cases;
    mod properties;
    mod world;
}
