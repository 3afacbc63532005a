//! The state of CUDA in one process: its devices, contexts and modules, and its links to the kernel and to MPS.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread::sleep;
use std::time::Duration;

use simulated_driver::cards::Card;
use simulated_driver::devices;
use simulated_driver::link::Link;
use simulated_driver::mps::{self, Admission, Call, limits};
use simulated_driver::protocol::{Answer, CudaError, GpuReport, Id, Limits, Request};

use crate::memory::Memory;
use crate::ptx::{self, Kernel, Shape};

/// A context, module or function as the caller holds it; never zero.
pub type Handle = u64;

/// A real context opens its descriptors some way into its start, and can have no work in flight until the end of it.
const HALF_A_CONTEXT_START: Duration = Duration::from_millis(60);
/// How soon a waiting thread hears of a fault.
const SYNC_POLL: Duration = Duration::from_millis(50);

/// The process that called `cuInit`. It is read before the lock, which a fork may have copied while it was held.
static STARTED_IN: AtomicU32 = AtomicU32::new(0);
static PROCESS: Mutex<Option<Process>> = Mutex::new(None);

thread_local! {
    static CONTEXT_STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

struct Device {
    gpu: GpuReport,
    limits: Limits,
    /// The primary context, and how often it is retained.
    primary: Option<(Handle, u32)>,
}

struct Context {
    device: i32,
    _node: File,
}

pub struct Process {
    kernel: Link,
    control_daemon: Option<Link>,
    devices: Vec<Device>,
    contexts: BTreeMap<Handle, Context>,
    memory: Memory,
    /// Each function with its module. A function's handle is its position plus one.
    functions: Vec<(Handle, Kernel)>,
    modules: Handle,
    _nodes: Vec<File>,
}

pub fn start() -> Answer<()> {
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

pub fn with<T>(call: impl FnOnce(&mut Process) -> Answer<T>) -> Answer<T> {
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

pub fn synchronize() -> Answer<()> {
    loop {
        match with(Process::pending)? {
            Duration::ZERO => return Ok(()),
            pending => sleep(pending.min(SYNC_POLL)),
        }
    }
}

/// Touches device memory once the queued work has ended.
pub fn on_memory(touch: impl FnOnce(&mut Memory) -> Option<()>) -> Answer<()> {
    synchronize()?;
    with(|process| touch(&mut process.memory).ok_or(CudaError::InvalidValue))
}

impl Process {
    fn new() -> Answer<Self> {
        let open = |node| devices::open(node).map_err(|_| CudaError::NoDevice);
        let mut nodes = vec![open(devices::CONTROL_NODE)?];
        let mut kernel = Link::to_kernel().map_err(|_| CudaError::NoDevice)?;
        let mut gpus = devices::reachable(kernel.ask(Request::Gpus)?);
        if gpus.iter().all(|gpu| gpu.lost) {
            return Err(CudaError::NoDevice);
        }
        nodes.push(devices::open(devices::UVM_NODE).map_err(|_| CudaError::Unknown)?);

        let mut control_daemon = Link::connect(&mps::pipe_directory().join(mps::CONTROL_SOCKET)).ok();
        let admit = |daemon: &mut Link| -> Answer<Admission> {
            daemon.exchange(&Call::NewClient).unwrap_or(Err(CudaError::MpsConnectionFailed))
        };
        let admission = control_daemon.as_mut().map(admit).transpose()?;
        gpus.retain(|gpu| admission.as_ref().is_none_or(|admission| admission.gpus.contains(&gpu.index)));
        let gpus = devices::visible_to_cuda(gpus);
        if gpus.is_empty() {
            return Err(CudaError::NoDevice);
        }
        nodes.extend(gpus.iter().filter_map(|gpu| devices::open(devices::node(&gpu.card)).ok()));
        kernel.ask::<()>(Request::Attach { server: admission.as_ref().map(|admission| admission.server) })?;

        let limits = limits_of(admission.as_ref(), &gpus);
        Ok(Self {
            kernel,
            control_daemon,
            devices: gpus.into_iter().zip(limits).map(|(gpu, limits)| Device { gpu, limits, primary: None }).collect(),
            contexts: BTreeMap::new(),
            memory: Memory::default(),
            functions: Vec::new(),
            modules: 0,
            _nodes: nodes,
        })
    }

    pub fn device_count(&self) -> i32 {
        self.devices.len() as i32
    }

    fn device(&mut self, ordinal: i32) -> Answer<&mut Device> {
        usize::try_from(ordinal).ok().and_then(|at| self.devices.get_mut(at)).ok_or(CudaError::InvalidDevice)
    }

    pub fn card(&mut self, device: i32) -> Answer<&Card> {
        Ok(&self.device(device)?.gpu.card)
    }

    pub fn attribute(&mut self, device: i32, attribute: u32) -> Answer<i32> {
        let multiprocessors = self.device(device)?.limits.multiprocessors;
        let (major, minor) = self.card(device)?.chip.compute_capability;
        Ok(match attribute {
            1 => ptx::MOST_THREADS_IN_A_BLOCK as i32,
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

    pub fn create_context(&mut self, device: i32) -> Answer<Handle> {
        let Device { gpu, limits, .. } = self.device(device)?;
        let (path, gpu, limits) = (devices::node(&gpu.card), gpu.index, *limits);
        if let Some(daemon) = &mut self.control_daemon {
            daemon.exchange::<()>(&Call::NewContext).map_err(|_| CudaError::MpsConnectionFailed)?;
        }
        sleep(HALF_A_CONTEXT_START);
        let node = devices::open(path).map_err(|_| CudaError::Unknown)?;
        let context: Id = self.kernel.ask(Request::CreateContext { gpu, descriptor: node.as_raw_fd(), limits })?;
        devices::claim(&node, context).map_err(|_| CudaError::Unknown)?;
        sleep(HALF_A_CONTEXT_START);
        self.contexts.insert(context, Context { device, _node: node });
        Ok(context)
    }

    pub fn destroy_context(&mut self, context: Handle) -> Answer<()> {
        let _open_until_destroyed = self.contexts.remove(&context).ok_or(CudaError::InvalidContext)?;
        self.memory.free_all(context);
        if current() == context {
            pop();
        }
        self.kernel.ask(Request::DestroyContext { context })
    }

    pub fn has_primary(&mut self, device: i32) -> Answer<bool> {
        Ok(self.device(device)?.primary.is_some())
    }

    pub fn retain_primary(&mut self, device: i32) -> Answer<Handle> {
        let (context, users) = match self.device(device)?.primary {
            Some(primary) => primary,
            None => (self.create_context(device)?, 0),
        };
        self.device(device)?.primary = Some((context, users + 1));
        Ok(context)
    }

    pub fn release_primary(&mut self, device: i32) -> Answer<()> {
        let primary = &mut self.device(device)?.primary;
        let (context, users) = primary.ok_or(CudaError::InvalidContext)?;
        *primary = (users > 1).then_some((context, users - 1));
        if users > 1 { Ok(()) } else { self.destroy_context(context) }
    }

    pub fn push(&self, context: Handle) -> Answer<()> {
        self.contexts.get(&context).ok_or(CudaError::InvalidContext)?;
        CONTEXT_STACK.try_with(|stack| stack.borrow_mut().push(context)).map_err(|_| CudaError::InvalidContext)
    }

    pub fn set_current(&self, context: Handle) -> Answer<()> {
        pop();
        if context == 0 { Ok(()) } else { self.push(context) }
    }

    pub fn current_device(&self) -> Answer<i32> {
        Ok(self.contexts.get(&current()).ok_or(CudaError::InvalidContext)?.device)
    }

    pub fn pending(&mut self) -> Answer<Duration> {
        self.kernel.ask(Request::Pending { context: current() })
    }

    /// Free and total bytes.
    pub fn memory_info(&mut self) -> Answer<(u64, u64)> {
        let total = self.card(self.current_device()?)?.bytes;
        Ok((self.kernel.ask(Request::FreeMemory { context: current() })?, total))
    }

    pub fn allocate(&mut self, bytes: u64) -> Answer<u64> {
        if bytes == 0 {
            return Err(CudaError::InvalidValue);
        }
        let context = current();
        let total = self.memory.allocated(context).saturating_add(bytes);
        self.kernel.ask::<()>(Request::Allocated { context, bytes: total })?;
        Ok(self.memory.allocate(context, bytes))
    }

    pub fn free(&mut self, address: u64) -> Answer<()> {
        let context = self.memory.free(address).ok_or(CudaError::InvalidValue)?;
        self.kernel.ask(Request::Allocated { context, bytes: self.memory.allocated(context) })
    }

    pub fn load_module(&mut self, source: &str) -> Answer<Handle> {
        self.pending()?;
        let kernels = ptx::parse(source).map_err(|reason| {
            eprintln!("simulated libcuda: {reason}");
            CudaError::InvalidPtx
        })?;
        self.modules += 1;
        self.functions.extend(kernels.into_iter().map(|kernel| (self.modules, kernel)));
        Ok(self.modules)
    }

    pub fn module(&self, module: Handle) -> Answer<Handle> {
        (1..=self.modules).contains(&module).then_some(module).ok_or(CudaError::InvalidHandle)
    }

    pub fn function(&self, module: Handle, name: &str) -> Answer<Handle> {
        let module = self.module(module)?;
        let position = self.functions.iter().position(|(owner, kernel)| *owner == module && kernel.name == name);
        Ok(position.ok_or(CudaError::NotFound)? as Handle + 1)
    }

    /// `argument` reads the caller's argument at a position, given its size.
    pub fn launch(
        &mut self,
        function: Handle,
        shape: Shape,
        argument: impl Fn(usize, usize) -> Answer<u64>,
    ) -> Answer<()> {
        let (_, kernel) = self.functions.get(function.wrapping_sub(1) as usize).ok_or(CudaError::InvalidHandle)?;
        if !shape.is_valid() {
            return Err(CudaError::InvalidValue);
        }
        let arguments = kernel.parameter_sizes.iter().enumerate().map(|(position, &bytes)| argument(position, bytes));
        let (lasts, fault) = match kernel.run(shape, &arguments.collect::<Answer<Vec<_>>>()?, &mut self.memory) {
            Ok(lasts) => (lasts, None),
            Err(error) => (Duration::ZERO, Some(error)),
        };
        match self.kernel.ask(Request::Launch { context: current(), lasts, fault }) {
            // A launch does not talk to the MPS server, so its loss shows only at the next wait.
            Err(CudaError::MpsRpcFailure) => Ok(()),
            answer => answer,
        }
    }
}

/// Outside MPS the environment limits nothing.
fn limits_of(admission: Option<&Admission>, gpus: &[GpuReport]) -> Vec<Limits> {
    let chips = gpus.iter().map(|gpu| gpu.card.chip);
    let Some(admission) = admission else {
        return chips.map(|chip| Limits { bytes: None, multiprocessors: chip.multiprocessors }).collect();
    };
    let percentage = limits::thread_percentage().unwrap_or(100.0).min(admission.thread_percentage);
    let memory = std::env::var("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT").unwrap_or_default();
    let limits = chips.zip(limits::memory_limits(&memory, gpus.len()));
    limits.map(|(chip, bytes)| Limits { bytes, multiprocessors: chip.multiprocessors_under(percentage) }).collect()
}
