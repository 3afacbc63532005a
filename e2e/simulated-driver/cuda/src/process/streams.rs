//! Streams, events and launches. All of a context's work runs in the order of its launch, whatever its stream.

use std::cell::Cell;
use std::time::{Duration, Instant};

use simulated_driver::protocol::{CudaError, CudaResult, DriverRequest};

use super::graphs::{Graph, Node};
use super::{Process, current};
use crate::handle::{Handle, Table};
use crate::ptx::Shape;

const PER_THREAD_STREAM: Handle = 2;
const RELAXED: u32 = 2;
const MAX_BLOCKS_ON_A_MULTIPROCESSOR: u64 = 32;

thread_local! {
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

pub fn exchange_capture_mode(mode: u32) -> u32 {
    CAPTURE_MODE.replace(mode)
}

#[derive(Clone)]
pub struct Launch {
    pub function: Handle,
    pub shape: Shape,
    pub arguments: Vec<u64>,
    pub is_cooperative: bool,
    /// It decides the multiprocessors.
    pub context: Handle,
}

struct Stream {
    context: Handle,
    priority: i32,
    /// An error once the capture has been broken.
    capture: Option<CudaResult<Graph>>,
}

struct Event {
    context: Handle,
    done_at: Instant,
}

#[derive(Default)]
pub struct Streams {
    streams: Table<Stream>,
    events: Table<Event>,
}

impl Streams {
    pub fn destroy_all_of(&mut self, context: Handle) {
        self.streams.retain(|stream| stream.context != context);
        self.events.retain(|event| event.context != context);
    }
}

impl Process {
    pub fn create_stream(&mut self, context: Handle, priority: i32) -> CudaResult<Handle> {
        self.require_context(context)?;
        Ok(self.streams.streams.insert(Stream { context, priority, capture: None }))
    }

    pub fn destroy_stream(&mut self, stream: Handle) -> CudaResult<()> {
        self.streams.streams.remove(stream).map(drop)
    }

    /// None for a default stream.
    fn stream(&mut self, stream: Handle) -> CudaResult<Option<&mut Stream>> {
        (stream > PER_THREAD_STREAM).then(|| self.streams.streams.get(stream)).transpose()
    }

    pub fn stream_context(&mut self, stream: Handle) -> CudaResult<Handle> {
        let context = self.stream(stream)?.map_or_else(current, |stream| stream.context);
        self.require_context(context).map(|()| context)
    }

    pub fn stream_priority(&mut self, stream: Handle) -> CudaResult<i32> {
        Ok(self.stream(stream)?.map_or(0, |stream| stream.priority))
    }

    pub fn capture(&mut self, stream: Handle) -> CudaResult<Option<&mut CudaResult<Graph>>> {
        Ok(self.stream(stream)?.and_then(|stream| stream.capture.as_mut()))
    }

    pub fn begin_capture(&mut self, stream: Handle) -> CudaResult<()> {
        let stream = self.stream(stream)?.ok_or(CudaError::StreamCaptureUnsupported)?;
        stream.capture.replace(Ok(Graph::default())).map_or(Ok(()), |_| Err(CudaError::InvalidValue))
    }

    pub fn end_capture(&mut self, stream: Handle) -> CudaResult<Handle> {
        let graph = self.stream(stream)?.and_then(|stream| stream.capture.take()).ok_or(CudaError::InvalidValue)??;
        Ok(self.add_graph(graph))
    }

    /// A query or a wait breaks a capture on its own stream, and any other unless the thread's mode is relaxed.
    fn break_captures(&mut self, own: Handle) -> CudaResult<()> {
        let streams = self.streams.streams.iter().filter(|(handle, _)| *handle == own || CAPTURE_MODE.get() != RELAXED);
        streams.filter_map(|(_, stream)| stream.capture.as_mut()).try_for_each(|capture| {
            *capture = Err(CudaError::StreamCaptureInvalidated);
            Err(CudaError::StreamCaptureUnsupported)
        })
    }

    /// How long the stream's work will still run.
    pub fn stream_pending(&mut self, stream: Handle) -> CudaResult<Duration> {
        self.break_captures(stream)?;
        let context = self.stream_context(stream)?;
        self.pending_in(context)
    }

    pub fn create_event(&mut self) -> CudaResult<Handle> {
        self.require_context(current())?;
        Ok(self.streams.events.insert(Event { context: current(), done_at: Instant::now() }))
    }

    pub fn destroy_event(&mut self, event: Handle) -> CudaResult<()> {
        self.streams.events.remove(event).map(drop)
    }

    pub fn record_event(&mut self, event: Handle, stream: Handle) -> CudaResult<()> {
        let context = self.stream_context(stream)?;
        let pending = self.pending_in(context)?;
        let event = Some(self.streams.events.get(event)?).filter(|event| event.context == context);
        event.ok_or(CudaError::InvalidHandle)?.done_at = Instant::now() + pending;
        Ok(())
    }

    pub fn wait_for_event(&mut self, stream: Handle, event: Handle) -> CudaResult<()> {
        self.stream_context(stream).and(self.streams.events.get(event).map(drop))
    }

    pub fn event_pending(&mut self, event: Handle) -> CudaResult<Duration> {
        self.break_captures(0)?;
        Ok(self.streams.events.get(event)?.done_at.saturating_duration_since(Instant::now()))
    }

    /// `argument` reads the caller's argument at a position, given its size.
    pub fn describe_launch(
        &self,
        function: Handle,
        shape: Shape,
        argument: impl Fn(usize, usize) -> CudaResult<u64>,
    ) -> CudaResult<Launch> {
        let sizes = self.kernel_of(function)?.parameter_sizes.iter().enumerate();
        if !shape.is_valid() {
            return Err(CudaError::InvalidValue);
        }
        let arguments = sizes.map(|(position, &bytes)| argument(position, bytes)).collect::<CudaResult<_>>()?;
        Ok(Launch { function, shape, arguments, is_cooperative: false, context: current() })
    }

    pub fn launch(&mut self, stream: Handle, launch: Launch) -> CudaResult<()> {
        let launch = Launch { context: self.stream_context(stream)?, ..launch };
        match self.capture(stream)? {
            Some(capture) => capture.as_mut().map_err(|error| *error)?.add(Node::Kernel(launch)),
            None => self.run(&launch)?,
        }
        Ok(())
    }

    pub(super) fn run(&mut self, launch: &Launch) -> CudaResult<()> {
        let multiprocessors = self.multiprocessors(launch.context)?;
        if launch.is_cooperative
            && launch.shape.blocks() > multiprocessors.len() as u64 * MAX_BLOCKS_ON_A_MULTIPROCESSOR
        {
            return Err(CudaError::CooperativeLaunchTooLarge);
        }
        let (_, kernel) = &self.functions[launch.function as usize - 1];
        let (lasts, fault) = match kernel.run(launch.shape, &launch.arguments, &multiprocessors, &mut self.memory) {
            Ok(lasts) => (lasts, None),
            Err(error) => (Duration::ZERO, Some(error)),
        };
        match self.kernel.request(DriverRequest::Launch { context: self.parent(launch.context), lasts, fault }) {
            // A launch does not talk to the MPS server, so its loss shows only at the next wait.
            Err(CudaError::MpsRpcFailure) => Ok(()),
            answer => answer,
        }
    }
}
