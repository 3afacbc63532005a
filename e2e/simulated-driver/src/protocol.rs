//! The requests that the libraries and programs send to the kernel driver. A GPU is named by its index.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cards::CardSpec;

pub const MIB: u64 = 1 << 20;

pub type Pid = u32;
/// Names a client, a context or a server; unlike a PID, it is never used again.
pub type Id = u64;

/// Each request's comment names the type of its answer.
#[derive(Debug, Serialize, Deserialize)]
pub enum DriverRequest {
    /// `Vec<GpuSnapshot>`
    Gpus,
    /// `Events`: waits for an Xid on one of `gpus`, from position `from` of the kernel's log on.
    Events { from: usize, gpus: Vec<usize>, timeout: Duration },
    /// `()`
    Inject { gpu: usize, injection: Injection },

    /// `()`: the caller is a CUDA process for as long as it lives.
    Attach { server: Option<Id> },
    /// `Id`: `descriptor` is the caller's descriptor of the GPU's device node, to be locked at the offset answered.
    CreateContext { gpu: usize, descriptor: i32, limits: Limits },
    /// `()`
    DestroyContext { context: Id },
    /// `()`: the context's allocations now add up to `bytes`.
    Allocated { context: Id, bytes: u64 },
    /// `u64`: the bytes that the context may still allocate.
    FreeMemory { context: Id },
    /// `()`: `fault` is the error in which the work ends, if any.
    Launch { context: Id, lasts: Duration, fault: Option<CudaError> },
    /// `Duration`: how long the context's queued work will still run.
    Pending { context: Id },

    /// `Id`: the caller is an MPS control daemon that runs the server with this PID until it disconnects.
    AdoptServer { pid: Pid, gpus: Vec<usize> },
    /// `ServerStatus`
    Server { server: Id },
    /// `Pid`: waits for a fault of the server after the first `seen`, and names the client that its log blames.
    NextFault { server: Id, seen: usize },
    /// `()`
    TerminateClient { server: Id, pid: Pid },
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Limits {
    pub bytes: Option<u64>,
    pub multiprocessors: u32,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Injection {
    Fault,
    Xid(u64),
    Lose,
    Restore,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GpuSnapshot {
    pub index: usize,
    pub card: CardSpec,
    pub lost: bool,
    pub busy: bool,
    pub processes: Vec<ProcessMemory>,
}

impl GpuSnapshot {
    pub fn used(&self) -> u64 {
        self.processes.iter().map(|process| process.bytes).sum()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ProcessMemory {
    pub pid: Pid,
    pub bytes: u64,
    pub mps_client: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ServerStatus {
    pub faulted: bool,
    pub clients: Vec<Pid>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Xid {
    pub gpu: usize,
    pub code: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Events {
    pub xid: Option<Xid>,
    /// Where the next search of the log should start.
    pub next: usize,
}

macro_rules! cuda_errors {
    ($($variant:ident = $code:literal, $name:literal, $text:literal;)*) => {
        /// The values of `CUresult` that the simulation gives.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
        pub enum CudaError {
            $($variant = $code,)*
        }

        impl CudaError {
            /// What `cuGetErrorName` and `cuGetErrorString` say of a code.
            pub fn describe(code: u32) -> Option<(&'static std::ffi::CStr, &'static std::ffi::CStr)> {
                match code {
                    0 => Some((c"CUDA_SUCCESS", c"no error")),
                    $($code => Some(($name, $text)),)*
                    _ => None,
                }
            }
        }
    };
}

cuda_errors! {
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"initialization error";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE", c"no CUDA-capable device is detected";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE", c"invalid device ordinal";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"invalid device context";
    EccUncorrectable = 214, c"CUDA_ERROR_ECC_UNCORRECTABLE", c"uncorrectable ECC error encountered";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX", c"a PTX JIT compilation failed";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE", c"invalid resource handle";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND", c"named symbol not found";
    NotReady = 600, c"CUDA_ERROR_NOT_READY", c"device not ready";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"an illegal memory access was encountered";
    LaunchTimeout = 702, c"CUDA_ERROR_LAUNCH_TIMEOUT", c"the launch timed out and was terminated";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED", c"unspecified launch failure";
    CooperativeLaunchTooLarge = 720, c"CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE", c"too many blocks in cooperative launch";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED", c"operation not supported";
    MpsConnectionFailed = 805, c"CUDA_ERROR_MPS_CONNECTION_FAILED", c"the MPS daemon or server cannot be reached";
    MpsRpcFailure = 806, c"CUDA_ERROR_MPS_RPC_FAILURE", c"a call to the MPS server failed";
    MpsServerNotReady = 807, c"CUDA_ERROR_MPS_SERVER_NOT_READY", c"the MPS server takes no new clients now";
    MpsMaxClientsReached = 808, c"CUDA_ERROR_MPS_MAX_CLIENTS_REACHED", c"the MPS server has no room for a client";
    MpsClientTerminated = 810, c"CUDA_ERROR_MPS_CLIENT_TERMINATED", c"the MPS server has ended this client";
    StreamCaptureUnsupported = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", c"not permitted during a capture";
    StreamCaptureInvalidated = 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", c"an earlier error broke the capture";
    GraphExecUpdateFailure = 910, c"CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE", c"the graphs differ in shape";
    Unknown = 999, c"CUDA_ERROR_UNKNOWN", c"unknown error";
}

impl std::fmt::Display for CudaError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (_, text) = Self::describe(*self as u32).expect("every variant is described");
        f.write_str(&text.to_string_lossy())
    }
}

impl std::error::Error for CudaError {}

pub type CudaResult<T> = Result<T, CudaError>;
