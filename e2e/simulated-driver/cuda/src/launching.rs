//! The C entry points for launches, streams, events, graphs and green contexts.

use std::ffi::{c_int, c_uint, c_void};
use std::time::Duration;
use std::{ptr, slice};

use simulated_driver::protocol::{CudaError, CudaResult};

use crate::handle::Handle;
use crate::process::{self, Launch, Node, Process, SmResource, with};
use crate::ptx::{self, Shape};
use crate::{non_null, put};

const COOPERATIVE: c_uint = 2;

type Arguments = *const *const u8;

/// `CUlaunchConfig`. An attribute is its ID, and a value that starts 8 bytes in.
#[repr(C)]
pub struct LaunchConfig {
    shape: Shape,
    shared_bytes: c_uint,
    stream: Handle,
    attributes: *const [c_uint; 18],
    attribute_count: c_uint,
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub struct KernelNodeParams {
    function: Handle,
    shape: Shape,
    shared_bytes: c_uint,
    arguments: Arguments,
    extra: *const c_void,
    kernel: Handle,
    context: Handle,
}

unsafe fn describe(process: &Process, function: Handle, shape: Shape, arguments: Arguments) -> CudaResult<Launch> {
    process.describe_launch(function, shape, |position, bytes| unsafe {
        Ok(ptx::from_bytes(slice::from_raw_parts(non_null(*non_null(arguments)?.add(position))?, bytes)))
    })
}

unsafe fn launch(
    function: Handle,
    shape: Shape,
    stream: Handle,
    arguments: Arguments,
    is_cooperative: bool,
) -> CudaResult<()> {
    with(|p| p.launch(stream, Launch { is_cooperative, ..unsafe { describe(p, function, shape, arguments) }? }))
}

/// A node keeps its context unless the parameters name one.
unsafe fn set_parameters(
    parameters: *const KernelNodeParams,
    node: impl Fn(&mut Process) -> CudaResult<&mut Node>,
) -> CudaResult<()> {
    let KernelNodeParams { function, shape, arguments, context, .. } = *unsafe { &*non_null(parameters)? };
    with(|p| {
        let new = unsafe { describe(p, function, shape, arguments) }?;
        let old = node(p)?.launch()?;
        *old = Launch {
            is_cooperative: old.is_cooperative,
            context: if context == 0 { old.context } else { context },
            ..new
        };
        Ok(())
    })
}

fn is_done(pending: Duration) -> CudaResult<()> {
    pending.is_zero().then_some(()).ok_or(CudaError::NotReady)
}

/// Allocations are simulated only in a capture.
fn capture(stream: Handle, node: Node) -> CudaResult<()> {
    with(|p| p.capture(stream)?.ok_or(CudaError::NotSupported)?.as_mut().map(|graph| graph.add(node)).map_err(|e| *e))
}

simulated_driver::export! {
    CudaError;

    fn cuLaunchKernel | cuLaunchKernel_ptsz(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, _shared_bytes: c_uint,
        stream: Handle, arguments: Arguments, _extra: *const c_void
    ) {
        launch(function, Shape { grid: [gx, gy, gz], block: [bx, by, bz] }, stream, arguments, false)
    }
    fn cuLaunchCooperativeKernel(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, _shared_bytes: c_uint,
        stream: Handle, arguments: Arguments
    ) {
        launch(function, Shape { grid: [gx, gy, gz], block: [bx, by, bz] }, stream, arguments, true)
    }
    fn cuLaunchKernelEx(config: *const LaunchConfig, function: Handle, arguments: Arguments, _extra: *const c_void) {
        let config = &*non_null(config)?;
        let mut attributes = (0..config.attribute_count as usize).map(|at| *config.attributes.add(at));
        let is_cooperative = attributes.any(|[id, _, value, ..]| id == COOPERATIVE && value != 0);
        launch(function, config.shape, config.stream, arguments, is_cooperative)
    }

    fn cuStreamCreate(out: *mut Handle, _flags: c_uint) { put(out, with(|p| p.create_stream(process::current(), 0))?) }
    fn cuStreamDestroy | cuStreamDestroy_v2(stream: Handle) { with(|p| p.destroy_stream(stream)) }
    fn cuStreamGetCtx(stream: Handle, out: *mut Handle) { put(out, with(|p| p.stream_context(stream))?) }
    fn cuStreamGetPriority(stream: Handle, out: *mut c_int) { put(out, with(|p| p.stream_priority(stream))?) }
    fn cuStreamQuery(stream: Handle) { is_done(with(|p| p.stream_pending(stream))?) }
    fn cuStreamSynchronize(stream: Handle) { process::wait(|p| p.stream_pending(stream)) }
    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: c_uint) { with(|p| p.wait_for_event(stream, event)) }
    fn cuEventCreate(out: *mut Handle, _flags: c_uint) { put(out, with(Process::create_event)?) }
    fn cuEventDestroy_v2(event: Handle) { with(|p| p.destroy_event(event)) }
    fn cuEventRecord(event: Handle, stream: Handle) { with(|p| p.record_event(event, stream)) }
    fn cuEventQuery(event: Handle) { is_done(with(|p| p.event_pending(event))?) }

    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_uint) { put(mode, process::exchange_capture_mode(*non_null(mode)?)) }
    fn cuStreamBeginCapture_v2(stream: Handle, _mode: c_uint) { with(|p| p.begin_capture(stream)) }
    fn cuStreamEndCapture(stream: Handle, out: *mut Handle) { put(out, with(|p| p.end_capture(stream))?) }
    fn cuStreamIsCapturing(stream: Handle, out: *mut c_uint) {
        put(out, with(|p| Ok(p.capture(stream)?.map_or(0, |graph| if graph.is_ok() { 1 } else { 2 })))?)
    }
    fn cuMemAllocAsync(out: *mut u64, _bytes: u64, stream: Handle) { capture(stream, Node::Allocation).and(put(out, 1)) }
    fn cuMemFreeAsync(_address: u64, stream: Handle) { capture(stream, Node::Free) }

    fn cuGraphClone(out: *mut Handle, graph: Handle) { put(out, with(|p| p.clone_graph(graph))?) }
    fn cuGraphDestroy(graph: Handle) { with(|p| p.destroy_graph(graph)) }
    fn cuGraphGetNodes(graph: Handle, out: *mut Handle, count: *mut usize) {
        let (nodes, room) = (with(|p| p.nodes(graph))?, if out.is_null() { 0 } else { *non_null(count)? });
        nodes.iter().take(room).enumerate().try_for_each(|(at, node)| put(out.add(at), *node)).and(put(count, nodes.len()))
    }
    fn cuGraphNodeFindInClone(out: *mut Handle, node: Handle, clone: Handle) {
        put(out, with(|p| p.node_in_clone(node, clone))?)
    }
    fn cuGraphNodeGetType(node: Handle, out: *mut c_uint) {
        put(out, with(|p| Ok(match p.node(node)? { Node::Kernel(_) => 0, Node::Allocation => 10, Node::Free => 11 }))?)
    }
    fn cuGraphKernelNodeGetAttribute(node: Handle, attribute: c_uint, out: *mut c_int) {
        put(out, (with(|p| Ok(p.node(node)?.launch()?.is_cooperative))? && attribute == COOPERATIVE).into())
    }
    fn cuGraphKernelNodeGetParams_v2(node: Handle, out: *mut KernelNodeParams) {
        let Launch { function, shape, arguments, context, .. } = with(|p| p.node(node)?.launch().cloned())?;
        // A real driver keeps these for as long as the node.
        let arguments = Vec::from_iter(arguments.leak().iter().map(|each| ptr::from_ref(each).cast())).leak().as_ptr();
        put(out, KernelNodeParams { function, shape, shared_bytes: 0, arguments, extra: ptr::null(), kernel: 0, context })
    }
    fn cuGraphKernelNodeSetParams_v2(node: Handle, parameters: *const KernelNodeParams) {
        set_parameters(parameters, |p| p.node(node))
    }
    fn cuGraphInstantiateWithFlags(out: *mut Handle, graph: Handle, flags: u64) {
        put(out, with(|p| p.instantiate(graph, flags))?)
    }
    fn cuGraphExecGetFlags(executable: Handle, out: *mut u64) { put(out, with(|p| p.executable_flags(executable))?) }
    fn cuGraphExecKernelNodeSetParams_v2(executable: Handle, node: Handle, parameters: *const KernelNodeParams) {
        set_parameters(parameters, |p| p.executable_node(executable, node))
    }
    fn cuGraphExecUpdate_v2(executable: Handle, graph: Handle, _result: *mut c_void) {
        with(|p| p.update_executable(executable, graph))
    }
    fn cuGraphExecDestroy(executable: Handle) { with(|p| p.destroy_executable(executable)) }
    fn cuGraphLaunch(executable: Handle, stream: Handle) { with(|p| p.launch_graph(executable, stream)) }

    fn cuDeviceGetDevResource(device: c_int, out: *mut SmResource, _kind: c_uint) {
        put(out, with(|p| p.sm_resource(device))?)
    }
    fn cuDevSmResourceSplitByCount(
        out: *mut SmResource, count: *mut c_uint, all: *const SmResource, rest: *mut SmResource, _flags: c_uint,
        least: c_uint
    ) {
        let (groups, left) = (*non_null(all)?).split(least, *non_null(count)?);
        groups.iter().enumerate().try_for_each(|(at, group)| put(out.wrapping_add(at), *group))?;
        put(count, groups.len() as c_uint).and(if rest.is_null() { Ok(()) } else { put(rest, left) })
    }
    fn cuDevResourceGenerateDesc(out: *mut Handle, resources: *const SmResource, count: c_uint) {
        put(out, with(|p| Ok(p.describe_resources(slice::from_raw_parts(non_null(resources)?, count as usize))))?)
    }
    fn cuGreenCtxCreate(out: *mut Handle, descriptor: Handle, device: c_int, _flags: c_uint) {
        put(out, with(|p| p.create_green_context(descriptor, device))?)
    }
    fn cuGreenCtxDestroy(green: Handle) { with(|p| p.destroy_green_context(green)) }
    fn cuCtxFromGreenCtx(out: *mut Handle, green: Handle) { put(out, green) }
    fn cuGreenCtxStreamCreate(out: *mut Handle, green: Handle, _flags: c_uint, priority: c_int) {
        put(out, with(|p| p.create_stream(green, priority))?)
    }
    fn cuStreamGetGreenCtx(stream: Handle, out: *mut Handle) {
        put(out, with(|p| p.stream_context(stream).map(|context| if p.is_green(context) { context } else { 0 }))?)
    }
}
