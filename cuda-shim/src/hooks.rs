//! The driver's functions that we replace, each with what it tells `streams`, `activity` or `burst`.
//!
//! Where several functions share a hook, it passes on as many arguments as the longest of them has. All of those are
//! in registers, so the shorter ones ignore the rest.

use std::{
    ffi::{c_int, c_uint, c_void},
    ptr, slice,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use crate::{
    activity,
    burst::{self, Work, graphs},
    driver::{
        self, COOPERATIVE, ChildGraphParams, Handle, LEGACY_STREAM, LaunchConfig, PER_THREAD_STREAM, SUCCESS, Status,
        dispatch::{Hook, Hooks, enter, hooks},
    },
    streams::{self, queries},
};

type Word = usize;

/// What the handle 0 stands for depends on the function.
#[inline(always)]
fn named(function: &str, stream: Handle) -> Handle {
    match stream {
        0 if function.ends_with("_ptsz") => PER_THREAD_STREAM,
        0 => LEGACY_STREAM,
        stream => stream,
    }
}

/// Between two launches a framework runs so much code that ours has left the CPU's caches. So the usual case, of no
/// limit to keep and a stream that already awaits a query, calls none of our other functions.
///
/// # Safety
/// `stream` is the program's, for the launch that `work` makes.
#[inline(always)]
unsafe fn launch(stream: Handle, work: Work) -> Status {
    // SAFETY: as the caller promises.
    unsafe {
        let status = match burst::limit() {
            Some(limit) => enter(|| burst::launch(stream, work, limit), || work.run_as_it_is()),
            None => work.run_as_it_is(),
        };
        if status == SUCCESS && !streams::awaits_query(stream) {
            record_launch(stream);
        }
        status
    }
}

/// # Safety
/// The program has just launched work on the stream.
#[cold]
unsafe fn record_launch(stream: Handle) {
    let record = || {
        // SAFETY: as the caller promises.
        unsafe { streams::on_launch(stream) };
        activity::on_launch();
    };
    enter(record, || ());
}

/// # Safety
/// `config` is as `cuLaunchKernelEx` takes it.
unsafe fn is_cooperative(config: &LaunchConfig) -> bool {
    // SAFETY: as the caller promises.
    let attributes = || unsafe { slice::from_raw_parts(config.attributes, config.attribute_count as usize) };
    !config.attributes.is_null() && attributes().iter().any(|each| each.id == COOPERATIVE && each.value.0 != 0)
}

#[allow(clippy::too_many_arguments, reason = "the arguments are the driver's")]
fn launches() -> Vec<Hook> {
    let mut all = Vec::new();
    all.extend(hooks!(without_enter ["cuLaunchKernel", "cuLaunchKernel_ptsz"] {
        |real, f: Handle, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared: c_uint,
         stream: Handle, arguments: Word, extra: Word| {
            let run = |stream| real(f, gx, gy, gz, bx, by, bz, shared, stream, arguments, extra);
            launch(named(NAME, stream), Work::Kernel { as_it_is: &|| run(stream), on_stream: &run })
        }
    }));
    all.extend(hooks!(without_enter ["cuLaunchKernelEx", "cuLaunchKernelEx_ptsz"] {
        |real, config: *const LaunchConfig, f: Handle, arguments: Word, extra: Word| {
            let as_it_is = &|| real(config, f, arguments, extra);
            let Some(config) = config.as_ref() else { return as_it_is() };
            let on_stream = &|stream| {
                let mut moved = *config;
                moved.stream = stream;
                real(&moved, f, arguments, extra)
            };
            let is_fixed = burst::limit().is_none() || is_cooperative(config);
            let work = if is_fixed { Work::Fixed(as_it_is) } else { Work::Kernel { as_it_is, on_stream } };
            launch(named(NAME, config.stream), work)
        }
    }));
    all.extend(hooks!(without_enter ["cuLaunchCooperativeKernel", "cuLaunchCooperativeKernel_ptsz"] {
        |real, f: Handle, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared: c_uint,
         stream: Handle, arguments: Word| {
            launch(named(NAME, stream), Work::Fixed(&|| real(f, gx, gy, gz, bx, by, bz, shared, stream, arguments)))
        }
    }));
    all.extend(hooks!(without_enter ["cuLaunch", "cuLaunchGrid", "cuLaunchGridAsync"] {
        |real, f: Handle, width: Word, height: Word, stream: Handle| {
            let own = if NAME == "cuLaunchGridAsync" { stream } else { 0 };
            launch(named(NAME, own), Work::Fixed(&|| real(f, width, height, stream)))
        }
    }));
    all.extend(hooks!(without_enter ["cuGraphLaunch", "cuGraphLaunch_ptsz"] {
        |real, executable: Handle, stream: Handle| {
            launch(named(NAME, stream), Work::Graph { executable, run: &|executable| real(executable, stream) })
        }
    }));
    all
}

fn captures() -> Vec<Hook> {
    let begin = hooks!([
        "cuStreamBeginCapture", "cuStreamBeginCapture_ptsz", "cuStreamBeginCapture_v2", "cuStreamBeginCapture_v2_ptsz",
        "cuStreamBeginCaptureToGraph", "cuStreamBeginCaptureToGraph_ptsz",
        "cuStreamBeginCaptureToCig", "cuStreamBeginCaptureToCig_ptsz"
    ] {
        |real, stream: Handle, b: Word, c: Word, d: Word, e: Word, f: Word| {
            queries::begin_capture(named(NAME, stream), || real(stream, b, c, d, e, f))
        }
    });
    let end = hooks!([
        "cuStreamEndCapture", "cuStreamEndCapture_ptsz", "cuStreamEndCaptureToCig", "cuStreamEndCaptureToCig_ptsz"
    ] {
        |real, stream: Handle, graph: Word| queries::end_capture(named(NAME, stream), || real(stream, graph))
    });
    begin.into_iter().chain(end).collect()
}

/// The program's own references to its primary context. A burst's partition holds one more.
static PRIMARY_REFERENCES: AtomicUsize = AtomicUsize::new(0);

fn end_primary_context(end: impl FnOnce() -> Status) -> Status {
    queries::end_primary_context(|| {
        burst::release_partition();
        end()
    })
}

fn lifetimes() -> Vec<Hook> {
    let mut all = Vec::new();
    all.extend(hooks!(["cuStreamDestroy", "cuStreamDestroy_v2"] {
        |real, stream: Handle| queries::destroy_stream(stream, || real(stream))
    }));
    all.extend(hooks!(["cuCtxDestroy", "cuCtxDestroy_v2", "cuCtxDetach", "cuGreenCtxDestroy"] {
        |real, context: Handle| match burst::has_partition_in(context) {
            true => end_primary_context(|| real(context)),
            false => queries::destroy_context(context, || real(context)),
        }
    }));
    all.extend(hooks!(["cuDevicePrimaryCtxReset", "cuDevicePrimaryCtxReset_v2"] {
        |real, device: c_int| end_primary_context(|| real(device))
    }));
    all.extend(hooks!(["cuDevicePrimaryCtxRetain"] {
        |real, context: Word, device: c_int| {
            let status = real(context, device);
            PRIMARY_REFERENCES.fetch_add((status == SUCCESS).into(), SeqCst);
            status
        }
    }));
    all.extend(hooks!(["cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxRelease_v2"] {
        |real, device: c_int| {
            let before = PRIMARY_REFERENCES.update(SeqCst, SeqCst, |count| count.saturating_sub(1));
            if before > 1 { real(device) } else { end_primary_context(|| real(device)) }
        }
    }));
    all
}

pub fn for_activity() -> Hooks {
    Hooks {
        hooks: [launches(), captures(), lifetimes()].into_iter().flatten().collect(),
        prefixes: &[
            "cuLaunch",
            "cuGraphLaunch",
            "cuStreamBegin",
            "cuStreamEnd",
            "cuStreamDestroy",
            "cuCtxDestroy",
            "cuGreenCtxDestroy",
            "cuDevicePrimaryCtxRe",
        ],
        // A share has one GPU.
        harmless: &["cuLaunchHostFunc", "cuLaunchCooperativeKernelMultiDevice"],
    }
}

/// Each line names a function that changes a node of an executable graph, and its twin for a graph.
macro_rules! node_setters {
    ($($name:literal => $for_graph:ident,)*) => {
        [$(hooks!(@one $name {
            |real, executable: Handle, node: Handle, parameters: *const c_void, context: Handle| {
                let set = |node| driver::$for_graph(node, parameters);
                after(real(executable, node, parameters, context), || graphs::on_node_changed(executable, node, set))
            }
        })),*]
    };
}

fn after(status: Status, on_success: impl FnOnce()) -> Status {
    if status == SUCCESS {
        on_success();
    }
    status
}

pub fn for_graphs() -> Hooks {
    let mut hooks = Vec::from(node_setters! {
        "cuGraphExecKernelNodeSetParams" => cuGraphKernelNodeSetParams,
        "cuGraphExecKernelNodeSetParams_v2" => cuGraphKernelNodeSetParams_v2,
        "cuGraphExecMemcpyNodeSetParams" => cuGraphMemcpyNodeSetParams,
        "cuGraphExecMemsetNodeSetParams" => cuGraphMemsetNodeSetParams,
        "cuGraphExecHostNodeSetParams" => cuGraphHostNodeSetParams,
        "cuGraphExecEventRecordNodeSetEvent" => cuGraphEventRecordNodeSetEvent,
        "cuGraphExecEventWaitNodeSetEvent" => cuGraphEventWaitNodeSetEvent,
        "cuGraphExecNodeSetParams" => cuGraphNodeSetParams,
    });
    hooks.extend(hooks!([
        "cuGraphInstantiate", "cuGraphInstantiate_v2", "cuGraphInstantiateWithFlags", "cuGraphInstantiateWithParams",
        "cuGraphInstantiateWithParams_ptsz"
    ] {
        |real, executable: *mut Handle, graph: Handle, c: Word, d: Word, e: Word| {
            after(real(executable, graph, c, d, e), || graphs::on_instantiated(*executable, graph))
        }
    }));
    hooks.extend(hooks!(["cuGraphExecUpdate", "cuGraphExecUpdate_v2"] {
        |real, executable: Handle, graph: Handle, c: Word, d: Word| {
            after(real(executable, graph, c, d), || graphs::on_updated(executable, graph))
        }
    }));
    hooks.extend(hooks!(["cuGraphExecChildGraphNodeSetParams"] {
        |real, executable: Handle, node: Handle, child: Handle| {
            let set = |node| driver::cuGraphNodeSetParams(node, ptr::from_ref(&ChildGraphParams::of(child)).cast());
            after(real(executable, node, child), || graphs::on_node_changed(executable, node, set))
        }
    }));
    hooks.extend(hooks!(["cuGraphNodeSetEnabled"] {
        |real, executable: Handle, node: Handle, is_enabled: c_uint| {
            after(real(executable, node, is_enabled), || if is_enabled == 0 { graphs::on_changed_beyond_copying(executable) })
        }
    }));
    hooks.extend(hooks!([
        "cuGraphExecBatchMemOpNodeSetParams", "cuGraphExecExternalSemaphoresSignalNodeSetParams",
        "cuGraphExecExternalSemaphoresWaitNodeSetParams"
    ] {
        |real, executable: Handle, node: Handle, value: Word| {
            after(real(executable, node, value), || graphs::on_changed_beyond_copying(executable))
        }
    }));
    hooks.extend(hooks!(["cuGraphExecDestroy"] {
        |real, executable: Handle| {
            graphs::forget(executable);
            real(executable)
        }
    }));
    Hooks { hooks, prefixes: &["cuGraphExec", "cuGraphInstantiate", "cuGraphNodeSetEn"], harmless: &["cuGraphExecGet"] }
}
