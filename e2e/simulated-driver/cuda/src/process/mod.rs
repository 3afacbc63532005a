//! The state of CUDA in one process: its devices, contexts and modules, and its connections to the kernel and to MPS.

mod graphs;
mod green;
mod streams;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread::sleep;
use std::time::Duration;

use simulated_driver::cards::CardSpec;
use simulated_driver::connection::Connection;
use simulated_driver::devices;
use simulated_driver::mps::{self, DaemonCall, ServerInfo, limits};
use simulated_driver::protocol::{CudaError, CudaResult, DriverRequest, GpuSnapshot, Id, Limits};

pub use self::graphs::Node;
pub use self::green::SmResource;
pub use self::streams::{Launch, exchange_capture_mode};
use crate::handle::Handle;
use crate::memory::Memory;
use crate::ptx::{self, Kernel};
use crate::startup;

/// A real context opens its descriptors some way into its start, and can have no work in flight until the end of it.
const HALF_A_CONTEXT_START: Duration = Duration::from_millis(60);
/// How soon a waiting thread notices a fault.
const SYNC_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The process that called `cuInit`. It is read before the lock, which a fork may have copied while it was held.
static STARTED_IN: AtomicU32 = AtomicU32::new(0);
static PROCESS: Mutex<Option<Process>> = Mutex::new(None);

thread_local! {
    static CONTEXT_STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

struct Device {
    gpu: GpuSnapshot,
    limits: Limits,
    /// The primary context, and how often it is retained.
    primary: Option<(Handle, u32)>,
}

struct Context {
    device: i32,
    _node: File,
}

pub struct Process {
    kernel: Connection,
    control_daemon: Option<Connection>,
    devices: Vec<Device>,
    contexts: BTreeMap<Handle, Context>,
    memory: Memory,
    /// Each function with its module. A function's handle is its position plus one.
    functions: Vec<(Handle, Kernel)>,
    modules: Handle,
    streams: streams::Streams,
    graphs: graphs::Graphs,
    green: green::GreenContexts,
    _nodes: Vec<File>,
}

pub fn start() -> CudaResult<()> {
    let pid = std::process::id();
    if STARTED_IN.compare_exchange(0, pid, Ordering::SeqCst, Ordering::SeqCst).is_err_and(|starter| starter != pid) {
        return Err(CudaError::NotInitialized);
    }
    let mut process = PROCESS.lock().unwrap_or_else(PoisonError::into_inner);
    if process.is_none() {
        *process = Some(Process::new()?);
    }
    Ok(())
}

pub fn with<T>(call: impl FnOnce(&mut Process) -> CudaResult<T>) -> CudaResult<T> {
    if STARTED_IN.load(Ordering::SeqCst) != std::process::id() {
        return Err(CudaError::NotInitialized);
    }
    call(PROCESS.lock().unwrap_or_else(PoisonError::into_inner).as_mut().ok_or(CudaError::NotInitialized)?)
}

pub fn current() -> Handle {
    CONTEXT_STACK.try_with(|stack| stack.borrow().last().copied()).ok().flatten().unwrap_or(0)
}

pub fn pop() -> Option<Handle> {
    CONTEXT_STACK.try_with(|stack| stack.borrow_mut().pop()).ok()?
}

pub fn synchronize() -> CudaResult<()> {
    wait(Process::pending)
}

pub fn wait(pending: impl Fn(&mut Process) -> CudaResult<Duration>) -> CudaResult<()> {
    loop {
        match with(&pending)? {
            Duration::ZERO => return Ok(()),
            pending => sleep(pending.min(SYNC_POLL_INTERVAL)),
        }
    }
}

/// Touches device memory once the queued work has ended.
pub fn on_memory(touch: impl FnOnce(&mut Memory) -> Option<()>) -> CudaResult<()> {
    synchronize()?;
    with(|process| touch(&mut process.memory).ok_or(CudaError::InvalidValue))
}

impl Process {
    fn new() -> CudaResult<Self> {
        startup::inject();
        let open = |node| devices::open(node).map_err(|_| CudaError::NoDevice);
        let mut nodes = vec![open(devices::CONTROL_NODE)?];
        let mut kernel = Connection::to_kernel().map_err(|_| CudaError::NoDevice)?;
        let mut gpus = devices::reachable(kernel.request(DriverRequest::Gpus)?);
        if gpus.iter().all(|gpu| gpu.lost) {
            return Err(CudaError::NoDevice);
        }
        nodes.push(devices::open(devices::UVM_NODE).map_err(|_| CudaError::Unknown)?);

        let mut control_daemon = Connection::connect(&mps::pipe_directory().join(mps::CONTROL_SOCKET)).ok();
        let admit = |daemon: &mut Connection| -> CudaResult<ServerInfo> {
            daemon.exchange(&startup::greeting()).unwrap_or(Err(CudaError::MpsConnectionFailed))
        };
        let server_info = control_daemon.as_mut().map(admit).transpose()?;
        gpus.retain(|gpu| server_info.as_ref().is_none_or(|server_info| server_info.gpus.contains(&gpu.index)));
        let gpus = devices::visible_to_cuda(gpus);
        if gpus.is_empty() {
            return Err(CudaError::NoDevice);
        }
        nodes.extend(gpus.iter().filter_map(|gpu| devices::open(devices::node(&gpu.card)).ok()));
        kernel.request::<()>(DriverRequest::Attach {
            server: server_info.as_ref().map(|server_info| server_info.server),
        })?;

        let limits = limits_of(server_info.as_ref(), &gpus);
        Ok(Self {
            kernel,
            control_daemon,
            devices: gpus.into_iter().zip(limits).map(|(gpu, limits)| Device { gpu, limits, primary: None }).collect(),
            contexts: BTreeMap::new(),
            memory: Memory::default(),
            functions: Vec::new(),
            modules: 0,
            streams: Default::default(),
            graphs: Default::default(),
            green: Default::default(),
            _nodes: nodes,
        })
    }

    pub fn device_count(&self) -> i32 {
        self.devices.len() as i32
    }

    fn device(&mut self, ordinal: i32) -> CudaResult<&mut Device> {
        usize::try_from(ordinal).ok().and_then(|at| self.devices.get_mut(at)).ok_or(CudaError::InvalidDevice)
    }

    pub fn card(&mut self, device: i32) -> CudaResult<&CardSpec> {
        Ok(&self.device(device)?.gpu.card)
    }

    pub fn attribute(&mut self, device: i32, attribute: u32) -> CudaResult<i32> {
        let multiprocessors = self.device(device)?.limits.multiprocessors;
        let (major, minor) = self.card(device)?.chip.compute_capability;
        Ok(match attribute {
            1 => ptx::MAX_THREADS_IN_A_BLOCK as i32,
            10 => 32, // threads in a warp
            16 => multiprocessors.cast_signed(),
            20 => 0, // compute mode: default
            41 => 1, // unified addressing
            75 => major,
            76 => minor,
            133 => self.control_daemon.is_some().into(),
            _ => return Err(CudaError::InvalidValue),
        })
    }

    pub fn create_context(&mut self, device: i32) -> CudaResult<Handle> {
        let Device { gpu, limits, .. } = self.device(device)?;
        let (path, gpu, limits) = (devices::node(&gpu.card), gpu.index, *limits);
        if let Some(daemon) = &mut self.control_daemon {
            daemon.exchange::<()>(&DaemonCall::NewContext).map_err(|_| CudaError::MpsConnectionFailed)?;
        }
        sleep(HALF_A_CONTEXT_START);
        let node = devices::open(path).map_err(|_| CudaError::Unknown)?;
        let context: Id =
            self.kernel.request(DriverRequest::CreateContext { gpu, descriptor: node.as_raw_fd(), limits })?;
        devices::claim(&node, context).map_err(|_| CudaError::Unknown)?;
        sleep(HALF_A_CONTEXT_START);
        self.contexts.insert(context, Context { device, _node: node });
        Ok(context)
    }

    pub fn destroy_context(&mut self, context: Handle) -> CudaResult<()> {
        let _open_until_destroyed = self.contexts.remove(&context).ok_or(CudaError::InvalidContext)?;
        self.memory.free_all(context);
        self.streams.destroy_all_of(context);
        if current() == context {
            pop();
        }
        self.kernel.request(DriverRequest::DestroyContext { context })
    }

    pub fn has_primary(&mut self, device: i32) -> CudaResult<bool> {
        Ok(self.device(device)?.primary.is_some())
    }

    pub fn retain_primary(&mut self, device: i32) -> CudaResult<Handle> {
        let (context, users) = match self.device(device)?.primary {
            Some(primary) => primary,
            None => (self.create_context(device)?, 0),
        };
        self.device(device)?.primary = Some((context, users + 1));
        Ok(context)
    }

    pub fn release_primary(&mut self, device: i32) -> CudaResult<()> {
        let primary = &mut self.device(device)?.primary;
        let (context, users) = primary.ok_or(CudaError::InvalidContext)?;
        *primary = (users > 1).then_some((context, users - 1));
        if users > 1 { Ok(()) } else { self.destroy_context(context) }
    }

    fn require_context(&self, context: Handle) -> CudaResult<()> {
        self.contexts.get(&self.parent(context)).map(drop).ok_or(CudaError::InvalidContext)
    }

    pub fn push(&self, context: Handle) -> CudaResult<()> {
        self.require_context(context)?;
        CONTEXT_STACK.try_with(|stack| stack.borrow_mut().push(context)).map_err(|_| CudaError::InvalidContext)
    }

    pub fn set_current(&self, context: Handle) -> CudaResult<()> {
        pop();
        if context == 0 { Ok(()) } else { self.push(context) }
    }

    pub fn current_device(&self) -> CudaResult<i32> {
        Ok(self.contexts.get(&current()).ok_or(CudaError::InvalidContext)?.device)
    }

    pub fn pending(&mut self) -> CudaResult<Duration> {
        self.pending_in(current())
    }

    fn pending_in(&mut self, context: Handle) -> CudaResult<Duration> {
        self.kernel.request(DriverRequest::Pending { context: self.parent(context) })
    }

    /// Free and total bytes.
    pub fn memory_info(&mut self) -> CudaResult<(u64, u64)> {
        let total = self.card(self.current_device()?)?.bytes;
        Ok((self.kernel.request(DriverRequest::FreeMemory { context: current() })?, total))
    }

    pub fn allocate(&mut self, bytes: u64) -> CudaResult<u64> {
        if bytes == 0 {
            return Err(CudaError::InvalidValue);
        }
        let context = current();
        let total = self.memory.allocated(context).saturating_add(bytes);
        self.kernel.request::<()>(DriverRequest::Allocated { context, bytes: total })?;
        Ok(self.memory.allocate(context, bytes))
    }

    pub fn free(&mut self, address: u64) -> CudaResult<()> {
        let context = self.memory.free(address).ok_or(CudaError::InvalidValue)?;
        self.kernel.request(DriverRequest::Allocated { context, bytes: self.memory.allocated(context) })
    }

    pub fn load_module(&mut self, source: &str) -> CudaResult<Handle> {
        self.pending()?;
        let kernels = ptx::parse(source).map_err(|reason| {
            eprintln!("simulated libcuda: {reason}");
            CudaError::InvalidPtx
        })?;
        self.modules += 1;
        self.functions.extend(kernels.into_iter().map(|kernel| (self.modules, kernel)));
        Ok(self.modules)
    }

    pub fn module(&self, module: Handle) -> CudaResult<Handle> {
        (1..=self.modules).contains(&module).then_some(module).ok_or(CudaError::InvalidHandle)
    }

    pub fn function(&self, module: Handle, name: &str) -> CudaResult<Handle> {
        let module = self.module(module)?;
        let position = self.functions.iter().position(|(owner, kernel)| *owner == module && kernel.name == name);
        Ok(position.ok_or(CudaError::NotFound)? as Handle + 1)
    }

    fn kernel_of(&self, function: Handle) -> CudaResult<&Kernel> {
        Ok(&self.functions.get(function.wrapping_sub(1) as usize).ok_or(CudaError::InvalidHandle)?.1)
    }
}

/// Outside MPS the environment limits nothing.
fn limits_of(server_info: Option<&ServerInfo>, gpus: &[GpuSnapshot]) -> Vec<Limits> {
    let chips = gpus.iter().map(|gpu| gpu.card.chip);
    let Some(server_info) = server_info else {
        return chips.map(|chip| Limits { bytes: None, multiprocessors: chip.multiprocessors }).collect();
    };
    let percentage = limits::thread_percentage().unwrap_or(100.0).min(server_info.thread_percentage);
    let memory = std::env::var("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT").unwrap_or_default();
    let limits = chips.zip(limits::memory_limits(&memory, gpus.len()));
    limits.map(|(chip, bytes)| Limits { bytes, multiprocessors: chip.multiprocessors_under(percentage) }).collect()
}
