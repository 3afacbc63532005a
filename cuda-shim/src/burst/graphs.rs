//! Confines a graph: launches a copy whose kernel nodes are in the partition's context.
//!
//! A program may destroy or change a graph once it has instantiated it. So each executable graph has a clone here, its
//! *source*, which follows the program's changes to the executable. The confined copy is made from that when needed.

use std::{
    collections::BTreeMap,
    ptr,
    sync::{Arc, Mutex},
};

use super::{attempt::Attempt, partition::Partition};
use crate::{
    driver::{
        self, CHILD_GRAPH_NODE, COOPERATIVE, DEVICE_UPDATABLE, Event, Handle, KERNEL_NODE, NOT_SUPPORTED, Result,
        SUCCESS, Status, output,
    },
    lock, now,
    streams::{Stream, StreamId},
};

const DEVICE_LAUNCH: u64 = 4;
const USE_NODE_PRIORITY: u64 = 8;

static EXECUTABLES: Mutex<BTreeMap<Handle, Arc<Mutex<Executable>>>> = Mutex::new(BTreeMap::new());

struct Executable {
    flags: u64,
    source: Result<Graph>,
    /// It has a state that no later update gives its source.
    is_beyond_copying: bool,
    /// Made when it is needed, and again after a change.
    confined: Attempt<ConfinedCopy>,
    last_launch: Option<(StreamId, Event)>,
}

struct Graph(Handle);

impl Graph {
    /// The driver refuses a graph that has allocations or conditional nodes.
    unsafe fn clone_of(graph: Handle) -> Result<Self> {
        // SAFETY: the caller has a valid graph.
        unsafe { output(|clone| driver::cuGraphClone(clone, graph)).map(Self) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours.
        let _ = unsafe { driver::cuGraphDestroy(self.0) };
    }
}

struct ConfinedCopy {
    executable: Handle,
    /// False if it has a kernel that was not moved.
    is_whole: bool,
    _partition: Arc<Partition>,
}

impl ConfinedCopy {
    fn new(source: &Graph, flags: u64, partition: &Arc<Partition>) -> Result<Self> {
        // SAFETY: the graphs and the context are ours.
        unsafe {
            driver::in_context(partition.context, || {
                let graph = Graph::clone_of(source.0)?;
                let is_whole = move_kernels(graph.0, partition)?;
                let flags = flags & USE_NODE_PRIORITY;
                let executable = output(|made| driver::cuGraphInstantiateWithFlags(made, graph.0, flags))?;
                Ok(Self { executable, is_whole, _partition: partition.clone() })
            })
        }
    }
}

impl Drop for ConfinedCopy {
    fn drop(&mut self) {
        // SAFETY: the executable is ours. The driver lets a launch in flight finish.
        let _ = unsafe { driver::cuGraphExecDestroy(self.executable) };
    }
}

/// Returns whether every kernel was moved. One that is cooperative, or of another context, stays.
///
/// # Safety
/// The graph is ours.
unsafe fn move_kernels(graph: Handle, partition: &Partition) -> Result<bool> {
    // SAFETY: as the caller promises. `nodes` has room for as many as the driver is told.
    unsafe {
        let mut count = output(|count| driver::cuGraphGetNodes(graph, ptr::null_mut(), count))?;
        let mut nodes = vec![0; count];
        if count > 0 {
            driver::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count)?;
        }
        nodes.into_iter().try_fold(true, |is_whole, node| {
            let is_moved = match output(|kind| driver::cuGraphNodeGetType(node, kind))? {
                KERNEL_NODE => move_kernel(node, partition)?,
                CHILD_GRAPH_NODE => {
                    move_kernels(output(|child| driver::cuGraphChildGraphNodeGetGraph(node, child))?, partition)?
                }
                _ => true,
            };
            Ok(is_whole && is_moved)
        })
    }
}

/// # Safety
/// The node is a kernel node in a graph of ours.
unsafe fn move_kernel(node: Handle, partition: &Partition) -> Result<bool> {
    // SAFETY: as the caller promises.
    unsafe {
        let has =
            |attribute| output(|value| driver::cuGraphKernelNodeGetAttribute(node, attribute, value)).map(|v| v.0 != 0);
        // A kernel's changes to such a node would not reach the copy.
        if has(DEVICE_UPDATABLE) == Ok(true) {
            return Err(NOT_SUPPORTED);
        }
        let mut parameters = output(|parameters| driver::cuGraphKernelNodeGetParams_v2(node, parameters))?;
        if has(COOPERATIVE)? || ![0, partition.primary].contains(&parameters.context) {
            return Ok(false);
        }
        parameters.context = partition.context;
        if parameters.kernel != 0 {
            parameters.function = 0;
        }
        driver::cuGraphKernelNodeSetParams_v2(node, (&raw const parameters).cast()).map(|()| true)
    }
}

fn find(executable: Handle) -> Option<Arc<Mutex<Executable>>> {
    lock(&EXECUTABLES).get(&executable).cloned()
}

fn change(executable: Handle, change: impl FnOnce(&mut Executable)) {
    if let Some(known) = find(executable) {
        let mut known = lock(&known);
        known.confined = Attempt::NONE;
        change(&mut known);
    }
}

/// # Safety
/// The program has just made `executable` from `graph`.
pub unsafe fn on_instantiated(executable: Handle, graph: Handle) {
    // SAFETY: as the caller promises.
    let (flags, source) =
        unsafe { (output(|flags| driver::cuGraphExecGetFlags(executable, flags)), Graph::clone_of(graph)) };
    let flags = flags.unwrap_or(DEVICE_LAUNCH);
    let is_beyond_copying = flags & DEVICE_LAUNCH != 0;
    let known = Executable { flags, source, is_beyond_copying, confined: Attempt::NONE, last_launch: None };
    let replaced = lock(&EXECUTABLES).insert(executable, Arc::new(Mutex::new(known)));
    drop(replaced);
}

/// # Safety
/// The program has just updated `executable` from `graph`.
pub unsafe fn on_updated(executable: Handle, graph: Handle) {
    // SAFETY: as the caller promises.
    change(executable, |known| known.source = unsafe { Graph::clone_of(graph) });
}

/// `set` makes the same change to a node of the source.
///
/// # Safety
/// The program has just changed `node` in `executable`.
pub unsafe fn on_node_changed(executable: Handle, node: Handle, set: impl FnOnce(Handle) -> Result) {
    change(executable, |known| {
        let Ok(source) = &known.source else { return };
        // SAFETY: as the caller promises.
        let own = unsafe { output(|own| driver::cuGraphNodeFindInClone(own, node, source.0)) };
        if let Err(status) = own.and_then(set) {
            known.source = Err(status);
        }
    });
}

pub fn on_changed_beyond_copying(executable: Handle) {
    change(executable, |known| known.is_beyond_copying = true);
}

pub fn forget(executable: Handle) {
    let forgotten = lock(&EXECUTABLES).remove(&executable);
    drop(forgotten);
}

pub fn drop_confined_copies() {
    let all: Vec<_> = lock(&EXECUTABLES).values().cloned().collect();
    for known in all {
        let mut known = lock(&known);
        (known.confined, known.last_launch) = (Attempt::NONE, None);
    }
}

/// Has `run` launch the executable, or its confined copy. Returns the status, and whether all of the work is confined.
///
/// # Safety
/// The executable and the stream are the program's, for this launch, and the stream is of the primary context.
pub unsafe fn launch(
    executable: Handle,
    stream: &Stream,
    partition: &Arc<Partition>,
    confine: bool,
    run: &dyn Fn(Handle) -> Status,
) -> (Status, bool) {
    let Some(known) = find(executable) else { return (run(executable), false) };
    let Executable { flags, source, is_beyond_copying, confined, last_launch } = &mut *lock(&known);
    // The driver runs the launches of one executable in order, on whichever streams. It cannot know that of a copy.
    // SAFETY: as the caller promises.
    let event = unsafe {
        match last_launch.take() {
            Some((last, event)) if last != stream.id => event.hold_back(stream.handle).map(|()| event),
            Some((_, event)) => Ok(event),
            None => Event::new(stream.owners.context),
        }
    };
    let source = source.as_ref().ok().filter(|_| confine && !*is_beyond_copying && event.is_ok());
    let in_use = source.map(|_| partition.lock());
    let copy =
        source.and_then(|source| confined.get_or_make(now(), || ConfinedCopy::new(source, *flags, partition)).ok());
    let result = match copy {
        Some(copy) if run(copy.executable) == SUCCESS => (SUCCESS, copy.is_whole),
        _ => (run(executable), false),
    };
    drop(in_use);
    // SAFETY: as the caller promises.
    *last_launch =
        event.ok().filter(|event| unsafe { event.record(stream.handle) }.is_ok()).map(|event| (stream.id, event));
    result
}
