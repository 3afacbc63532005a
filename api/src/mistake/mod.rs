//! Mistakes that the API server accepts. The webhook warns of them at `kubectl apply`, and `doctor` finds them later.
//!
//! [`in_workload`], [`in_share`] and [`in_quota`] each take one object and return its mistakes. `spelling` tells which
//! name was meant. A user's text is always quoted and escaped, since the result is printed in a terminal.

mod quota;
mod share;
mod spelling;
mod workload;

use std::fmt;

pub use self::{
    quota::in_quota,
    share::in_share,
    spelling::existing_shares,
    workload::{Surroundings, concerns_gpus, gpu_resources, in_workload, is_gpu_resource, read_unoffered},
};
use crate::reason::MistakeReason;

#[derive(Clone, Debug, PartialEq)]
pub struct Mistake {
    pub reason: MistakeReason,
    pub problem: String,
    /// What to write instead.
    pub cure: String,
}

impl Mistake {
    fn new(reason: MistakeReason, problem: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { reason, problem: problem.into(), cure: cure.into() }
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.problem, self.cure)
    }
}
