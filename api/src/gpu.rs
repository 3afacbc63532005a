//! The states of a GPU. A node works them out, and its `GpuNode` reports them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The most CUDA contexts that one MPS server takes.
pub const MAX_CONTEXTS: u32 = 48;

/// With this many in use, a server is about to run out of contexts.
pub const NEARLY_ALL_CONTEXTS: u32 = MAX_CONTEXTS - 4;

/// A fault counts as recent for this long.
pub const RECENT_FAULT_SECONDS: u64 = 3600;

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum Health {
    #[default]
    Starting,
    Healthy,
    Faulted,
    Failed,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum Mode {
    #[default]
    Free,
    Shared,
    Whole,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum MpsState {
    #[default]
    Down,
    Active,
    Fault,
}
