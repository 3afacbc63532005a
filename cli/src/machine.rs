//! `top` and `doctor` for one machine with no Kubernetes. The program `gpushare` gathers the facts, and these print them.

use gpushare_api::node::Gpu;

pub use crate::{
    doctor::machine::run as doctor,
    terminal::{Format, plain, print},
    top::{machine::run as top, watch::WatchOptions},
};

pub struct Machine {
    pub name: String,
    pub driver_version: String,
    /// In a tenant, `pod` is the run's PID and `container` its command.
    pub gpus: Vec<Gpu>,
    /// The PID of each run that has no GPU yet, and why.
    pub waiting: Vec<(u32, String)>,
    /// Why some run has no kill protection.
    pub unprotected: Option<String>,
}
