//! Graphs that were captured from one stream, and their executable forms.

use simulated_driver::protocol::{CudaError, CudaResult};

use super::Process;
use super::streams::Launch;
use crate::handle::{self, Handle, Table};

#[derive(Clone)]
pub enum Node {
    Kernel(Launch),
    Allocation,
    Free,
}

#[derive(Clone)]
struct Entry {
    handle: Handle,
    /// In a clone: the node that it was cloned from.
    original: Handle,
    node: Node,
}

#[derive(Clone, Default)]
pub struct Graph(Vec<Entry>);

impl Graph {
    pub fn add(&mut self, node: Node) {
        self.0.push(Entry { handle: handle::next(), original: 0, node });
    }
}

#[derive(Default)]
pub struct Graphs {
    graphs: Table<Graph>,
    /// Each with its flags.
    executables: Table<(Graph, u64)>,
}

impl Node {
    pub fn launch(&mut self) -> CudaResult<&mut Launch> {
        if let Self::Kernel(launch) = self { Ok(launch) } else { Err(CudaError::InvalidValue) }
    }
}

impl Process {
    pub(super) fn add_graph(&mut self, graph: Graph) -> Handle {
        self.graphs.graphs.insert(graph)
    }

    pub fn destroy_graph(&mut self, graph: Handle) -> CudaResult<()> {
        self.graphs.graphs.remove(graph).map(drop)
    }

    pub fn clone_graph(&mut self, graph: Handle) -> CudaResult<Handle> {
        let entries = self.graphs.graphs.get(graph)?.0.iter().cloned().map(|mut entry| {
            entry.node.launch().or(Err(CudaError::NotSupported))?;
            Ok(Entry { handle: handle::next(), original: entry.handle, ..entry })
        });
        let clone = Graph(entries.collect::<CudaResult<_>>()?);
        Ok(self.add_graph(clone))
    }

    pub fn nodes(&mut self, graph: Handle) -> CudaResult<Vec<Handle>> {
        Ok(self.graphs.graphs.get(graph)?.0.iter().map(|entry| entry.handle).collect())
    }

    pub fn node(&mut self, node: Handle) -> CudaResult<&mut Node> {
        let mut entries = self.graphs.graphs.iter().flat_map(|(_, graph)| &mut graph.0);
        Ok(&mut entries.find(|entry| entry.handle == node).ok_or(CudaError::InvalidValue)?.node)
    }

    pub fn node_in_clone(&mut self, node: Handle, clone: Handle) -> CudaResult<Handle> {
        let found = self.graphs.graphs.get(clone)?.0.iter().find(|entry| entry.original == node);
        Ok(found.ok_or(CudaError::InvalidValue)?.handle)
    }

    pub fn instantiate(&mut self, graph: Handle, flags: u64) -> CudaResult<Handle> {
        let graph = self.graphs.graphs.get(graph)?.clone();
        Ok(self.graphs.executables.insert((graph, flags)))
    }

    pub fn destroy_executable(&mut self, executable: Handle) -> CudaResult<()> {
        self.graphs.executables.remove(executable).map(drop)
    }

    pub fn executable_flags(&mut self, executable: Handle) -> CudaResult<u64> {
        Ok(self.graphs.executables.get(executable)?.1)
    }

    /// `node` is of the graph that the executable was made from.
    pub fn executable_node(&mut self, executable: Handle, node: Handle) -> CudaResult<&mut Node> {
        let entries = &mut self.graphs.executables.get(executable)?.0.0;
        Ok(&mut entries.iter_mut().find(|entry| entry.handle == node).ok_or(CudaError::InvalidValue)?.node)
    }

    pub fn update_executable(&mut self, executable: Handle, graph: Handle) -> CudaResult<()> {
        let (old, new) = (&mut self.graphs.executables.get(executable)?.0.0, &self.graphs.graphs.get(graph)?.0);
        if old.len() != new.len() {
            return Err(CudaError::GraphExecUpdateFailure);
        }
        old.iter_mut().zip(new).for_each(|(old, new)| old.node = new.node.clone());
        Ok(())
    }

    /// Each kernel runs in its node's context, whatever the stream's is.
    pub fn launch_graph(&mut self, executable: Handle, stream: Handle) -> CudaResult<()> {
        self.stream_context(stream)?;
        let entries = self.graphs.executables.get(executable)?.0.0.clone();
        entries
            .iter()
            .try_for_each(|entry| if let Node::Kernel(launch) = &entry.node { self.run(launch) } else { Ok(()) })
    }
}
