//! MPS: the control [`daemon`], the messages on its sockets, and the [`limits`] that a client's environment sets.

pub mod daemon;
pub mod limits;
mod log;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::protocol::Id;

pub const CONTROL_SOCKET: &str = "control";
pub const PRIVILEGED_SOCKET: &str = "control_privileged";

pub fn pipe_directory() -> PathBuf {
    std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").map_or_else(|| "/tmp/nvidia-mps".into(), PathBuf::from)
}

#[derive(Serialize, Deserialize)]
pub enum DaemonCall {
    /// From `cuInit`; the answer is a `CudaResult<ServerInfo>`.
    NewClient,
    /// From `cuInit` in a `libcuda` that is newer than the driver. No answer comes.
    NewerClient,
    /// From a client that is about to make a context; the answer is `()`.
    NewContext,
    /// From the control program; the answer is the text to print.
    Command(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ServerInfo {
    pub server: Id,
    pub gpus: Vec<usize>,
    pub thread_percentage: f64,
}
