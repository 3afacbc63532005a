//! The functions and types of CUDA's driver that the shim itself uses.

#![allow(non_snake_case, clippy::too_many_arguments, reason = "the names and arguments are the driver's")]

pub mod dispatch;

use std::{
    ffi::{c_int, c_uint, c_void},
    sync::atomic::{AtomicUsize, Ordering},
};

use crate::elf::File;

/// `CUresult`.
pub type Status = c_uint;
pub type Result<T = ()> = std::result::Result<T, Status>;
pub const SUCCESS: Status = 0;
pub const OUT_OF_MEMORY: Status = 2;
pub const NOT_READY: Status = 600;
pub const NOT_SUPPORTED: Status = 801;

/// A share has one GPU.
pub const DEVICE: c_int = 0;

/// A context, stream, event, graph or node. 0 is none.
pub type Handle = usize;
pub const LEGACY_STREAM: Handle = 1;
pub const PER_THREAD_STREAM: Handle = 2;

/// `CUgraphNodeType`.
pub const KERNEL_NODE: c_uint = 0;
pub const CHILD_GRAPH_NODE: c_uint = 4;

/// `CUlaunchAttributeID`.
pub const COOPERATIVE: c_uint = 2;
pub const DEVICE_UPDATABLE: c_uint = 13;

/// `CUlaunchAttributeValue`, where it is an int.
#[derive(Default)]
#[repr(C, align(8))]
pub struct AttributeValue(pub c_int, [c_int; 15]);

#[repr(C)]
pub struct LaunchAttribute {
    pub id: c_uint,
    pub value: AttributeValue,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct LaunchConfig {
    shape: [c_uint; 7],
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[derive(Default)]
#[repr(C)]
pub struct KernelNodeParams {
    pub function: Handle,
    shape: [c_uint; 7],
    arguments: [usize; 2],
    pub kernel: Handle,
    pub context: Handle,
}

/// `CUgraphNodeParams`, of the type for a child graph, which the driver then clones.
#[derive(Default)]
#[repr(C)]
pub struct ChildGraphParams {
    kind: [c_uint; 4],
    graph: Handle,
    rest: [u64; 29],
}

impl ChildGraphParams {
    pub fn of(graph: Handle) -> Self {
        Self { kind: [CHILD_GRAPH_NODE, 0, 0, 0], graph, ..Self::default() }
    }
}

/// `CUdevResource`, of the type SM.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct SmResource {
    private: [u32; 24],
    pub sm_count: u32,
    /// 0 before CUDA 13.
    pub min_partition_size: u32,
    rest: [u32; 10],
}

/// A function that the driver lacks fails with `NOT_SUPPORTED`.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_upper_case_globals)]
        mod address {
            $(pub static $name: super::AtomicUsize = super::AtomicUsize::new(0);)*
        }

        pub fn find_functions(libcuda: &File) {
            $(address::$name.store(libcuda.function(stringify!($name)).unwrap_or(0), Ordering::Release);)*
        }

        $(#[inline]
        pub unsafe fn $name($($argument: $type),*) -> Result {
            type Function = Option<unsafe extern "C" fn($($type),*) -> Status>;
            // SAFETY: the type is that of cuda.h, and the caller vouches for the arguments.
            unsafe {
                let function = std::mem::transmute::<usize, Function>(address::$name.load(Ordering::Acquire));
                check(function.ok_or(NOT_SUPPORTED)?($($argument),*))
            }
        })*
    };
}

functions! {
    cuCtxGetCurrent(context: *mut Handle);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(context: *mut Handle);
    cuCtxSynchronize();
    cuDevicePrimaryCtxGetState(device: c_int, flags: *mut c_uint, is_active: *mut c_int);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
    cuDevicePrimaryCtxRelease_v2(device: c_int);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);

    cuStreamGetCtx(stream: Handle, context: *mut Handle);
    cuStreamGetGreenCtx(stream: Handle, green: *mut Handle);
    cuStreamGetPriority(stream: Handle, priority: *mut c_int);
    cuStreamIsCapturing(stream: Handle, status: *mut c_uint);
    cuStreamQuery(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    cuStreamDestroy_v2(stream: Handle);
    cuEventCreate(event: *mut Handle, flags: c_uint);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventQuery(event: Handle);
    cuEventDestroy_v2(event: Handle);

    cuDeviceGetDevResource(device: c_int, resource: *mut SmResource, kind: c_uint);
    cuDevSmResourceSplitByCount(
        groups: *mut SmResource, count: *mut c_uint, all: *const SmResource, rest: *mut SmResource, flags: c_uint,
        least: c_uint
    );
    cuDevResourceGenerateDesc(descriptor: *mut Handle, resources: *mut SmResource, count: c_uint);
    cuGreenCtxCreate(green: *mut Handle, descriptor: Handle, device: c_int, flags: c_uint);
    cuGreenCtxStreamCreate(stream: *mut Handle, green: Handle, flags: c_uint, priority: c_int);
    cuGreenCtxDestroy(green: Handle);
    cuCtxFromGreenCtx(context: *mut Handle, green: Handle);

    cuGraphClone(clone: *mut Handle, graph: Handle);
    cuGraphDestroy(graph: Handle);
    cuGraphGetNodes(graph: Handle, nodes: *mut Handle, count: *mut usize);
    cuGraphNodeGetType(node: Handle, kind: *mut c_uint);
    cuGraphNodeFindInClone(found: *mut Handle, node: Handle, clone: Handle);
    cuGraphChildGraphNodeGetGraph(node: Handle, graph: *mut Handle);
    cuGraphKernelNodeGetAttribute(node: Handle, attribute: c_uint, value: *mut AttributeValue);
    cuGraphKernelNodeGetParams_v2(node: Handle, parameters: *mut KernelNodeParams);
    cuGraphKernelNodeSetParams(node: Handle, parameters: *const c_void);
    cuGraphKernelNodeSetParams_v2(node: Handle, parameters: *const c_void);
    cuGraphMemcpyNodeSetParams(node: Handle, parameters: *const c_void);
    cuGraphMemsetNodeSetParams(node: Handle, parameters: *const c_void);
    cuGraphHostNodeSetParams(node: Handle, parameters: *const c_void);
    cuGraphEventRecordNodeSetEvent(node: Handle, event: *const c_void);
    cuGraphEventWaitNodeSetEvent(node: Handle, event: *const c_void);
    cuGraphNodeSetParams(node: Handle, parameters: *const c_void);
    cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
    cuGraphExecGetFlags(executable: Handle, flags: *mut u64);
    cuGraphExecDestroy(executable: Handle);
}

pub fn has_green_contexts() -> bool {
    address::cuGreenCtxStreamCreate.load(Ordering::Acquire) != 0
}

/// Our thread calls the driver, so the program must not unload it.
pub fn keep_loaded() {
    // SAFETY: the library is loaded, so none of its code runs.
    unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE) };
}

pub fn check(status: Status) -> Result {
    if status == SUCCESS { Ok(()) } else { Err(status) }
}

/// The value that `call` writes.
pub fn output<T: Default>(call: impl FnOnce(&mut T) -> Result) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

/// Fails if the program has not started it.
pub fn primary_context() -> Result<Handle> {
    // SAFETY: the pointers are to what the calls write. The program's own reference keeps the context.
    unsafe {
        if output(|is_active| cuDevicePrimaryCtxGetState(DEVICE, &mut 0, is_active))? == 0 {
            return Err(NOT_SUPPORTED);
        }
        let context = output(|context| cuDevicePrimaryCtxRetain(context, DEVICE))?;
        cuDevicePrimaryCtxRelease_v2(DEVICE).map(|()| context)
    }
}

/// Does `work` with `context` current. It also allows the calls that a graph capture on another thread would forbid.
///
/// # Safety
/// The context has not been destroyed.
pub unsafe fn in_context<T>(context: Handle, work: impl FnOnce() -> Result<T>) -> Result<T> {
    const RELAXED: c_uint = 2;
    let mut mode = RELAXED;
    // SAFETY: as the caller promises.
    unsafe {
        cuThreadExchangeStreamCaptureMode(&mut mode)?;
        let result = cuCtxPushCurrent_v2(context).and_then(|()| {
            let result = work();
            cuCtxPopCurrent_v2(&mut 0).and(result)
        });
        cuThreadExchangeStreamCaptureMode(&mut mode).and(result)
    }
}

/// An event of our own. It must be dropped before its context is destroyed.
pub struct Event(Handle);

impl Event {
    /// # Safety
    /// As for [`in_context`].
    pub unsafe fn new(context: Handle) -> Result<Self> {
        const DISABLE_TIMING: c_uint = 2;
        // SAFETY: as the caller promises.
        unsafe { in_context(context, || output(|event| cuEventCreate(event, DISABLE_TIMING)).map(Self)) }
    }

    /// # Safety
    /// The stream has not been destroyed.
    pub unsafe fn record(&self, stream: Handle) -> Result {
        // SAFETY: as the caller promises.
        unsafe { cuEventRecord(self.0, stream) }
    }

    /// Has the stream's later work wait for the event.
    ///
    /// # Safety
    /// The stream has not been destroyed.
    pub unsafe fn hold_back(&self, stream: Handle) -> Result {
        // SAFETY: as the caller promises.
        unsafe { cuStreamWaitEvent(stream, self.0, 0) }
    }

    /// Only within [`in_context`], since a graph capture forbids the query.
    pub fn is_pending(&self) -> bool {
        // SAFETY: the event is ours.
        unsafe { cuEventQuery(self.0) == Err(NOT_READY) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        let _ = unsafe { cuEventDestroy_v2(self.0) };
    }
}
