//! Keeps the streams on which the program has launched work, and asks the driver whether any of them still has some.
//!
//! A query breaks a graph capture, and crashes on a stream or context that has been destroyed. So those calls of the
//! program, and its exit, never overlap with one.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex, Once,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use crate::{
    activity,
    burst::StreamState,
    driver::{self, Event, Handle, NOT_READY, PER_THREAD_STREAM, Result, SUCCESS, Status, output},
    fork, lock,
};

/// A default stream has the same handle in every context, and the per-thread one in every thread.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub struct StreamId {
    handle: Handle,
    context: Handle,
    thread: libc::pthread_t,
}

impl StreamId {
    fn of(handle: Handle) -> Self {
        // SAFETY: neither call has a precondition.
        unsafe {
            let current = || output(|context| driver::cuCtxGetCurrent(context)).unwrap_or(0);
            let context = if handle <= PER_THREAD_STREAM { current() } else { 0 };
            Self { handle, context, thread: if handle == PER_THREAD_STREAM { libc::pthread_self() } else { 0 } }
        }
    }
}

pub struct Stream {
    pub id: StreamId,
    pub handle: Handle,
    pub context: Handle,
    pub burst: Mutex<StreamState>,
    may_have_work: AtomicBool,
    /// Recorded after each launch on a per-thread stream, which no other thread can query.
    last_launch: Option<Event>,
}

struct Queries {
    /// The streams on which a capture has begun.
    captures: BTreeSet<StreamId>,
    is_exiting: bool,
}

static STREAMS: Mutex<BTreeMap<StreamId, Arc<Stream>>> = Mutex::new(BTreeMap::new());
/// Held during a query. Launches never take it.
static QUERIES: Mutex<Queries> = Mutex::new(Queries { captures: BTreeSet::new(), is_exiting: false });

/// # Safety
/// `handle` is a stream that the program is launching on.
pub unsafe fn get(handle: Handle) -> Result<Arc<Stream>> {
    let id = StreamId::of(handle);
    if let Some(stream) = lock(&STREAMS).get(&id) {
        return Ok(stream.clone());
    }
    stop_queries_at_exit();
    // SAFETY: as the caller promises.
    let (context, last_launch) = unsafe {
        let context = output(|context| driver::cuStreamGetCtx(handle, context))?;
        (context, (handle == PER_THREAD_STREAM).then(|| Event::new(context)).transpose()?)
    };
    let stream = Stream { id, handle, context, burst: Mutex::default(), may_have_work: false.into(), last_launch };
    Ok(lock(&STREAMS).entry(id).or_insert(Arc::new(stream)).clone())
}

/// Handlers run in the reverse of the order in which they were registered, so this one runs before CUDA's.
fn stop_queries_at_exit() {
    extern "C" fn stop() {
        if !fork::is_child() {
            lock(&QUERIES).is_exiting = true;
            activity::on_exit();
        }
    }
    static ONCE: Once = Once::new();
    // SAFETY: this library is never unloaded.
    ONCE.call_once(|| unsafe {
        libc::atexit(stop);
    });
}

/// # Safety
/// The stream has not been destroyed.
pub unsafe fn is_capturing(handle: Handle) -> bool {
    // SAFETY: as the caller promises.
    unsafe { output(|status| driver::cuStreamIsCapturing(handle, status)) != Ok(0) }
}

/// # Safety
/// The program has just launched work on the stream.
pub unsafe fn on_launch(handle: Handle) {
    // SAFETY: as the caller promises.
    unsafe {
        let Ok(stream) = get(handle) else { return };
        if let Some(event) = stream.last_launch.as_ref().filter(|_| !is_capturing(handle)) {
            let _ = event.record(handle);
        }
        stream.may_have_work.store(true, SeqCst);
    }
}

/// Whether launched work has yet to finish. None while that cannot be asked.
pub fn have_work() -> Option<bool> {
    let queries = lock(&QUERIES);
    if queries.is_exiting || !queries.captures.is_empty() {
        return None;
    }
    let streams: Vec<_> = lock(&STREAMS).values().filter(|each| each.may_have_work.load(SeqCst)).cloned().collect();
    Some(streams.iter().any(|stream| {
        stream.may_have_work.store(false, SeqCst);
        // SAFETY: a stream is forgotten before it or its context is destroyed, and that needs the lock that we hold.
        let answer = unsafe {
            driver::in_context(stream.context, || match &stream.last_launch {
                Some(event) => Ok(event.is_pending()),
                None => Ok(driver::cuStreamQuery(stream.handle) == Err(NOT_READY)),
            })
        };
        stream.may_have_work.fetch_or(answer == Ok(true), SeqCst);
        answer == Ok(true)
    }))
}

pub fn begin_capture(handle: Handle, begin: impl FnOnce() -> Status) -> Status {
    let mut queries = lock(&QUERIES);
    let status = begin();
    if status == SUCCESS {
        queries.captures.insert(StreamId::of(handle));
    }
    status
}

/// # Safety
/// `handle` is the stream that the program has passed to `end`.
pub unsafe fn end_capture(handle: Handle, end: impl FnOnce() -> Status) -> Status {
    let mut queries = lock(&QUERIES);
    let (status, id) = (end(), StreamId::of(handle));
    // A call that fails may have ended the capture or not.
    // SAFETY: the stream of a capture has not been destroyed.
    if queries.captures.contains(&id) && !unsafe { is_capturing(handle) } {
        queries.captures.remove(&id);
    }
    status
}

pub fn destroy(handle: Handle, destroy: impl FnOnce() -> Status) -> Status {
    let (mut queries, id) = (lock(&QUERIES), StreamId::of(handle));
    let forgotten = lock(&STREAMS).remove(&id);
    drop(forgotten);
    let status = destroy();
    queries.captures.remove(&id);
    status
}

/// Forgets every stream, and then has `destroy` destroy a context. Streams that live on return with their next launch.
pub fn forget_all(destroy: impl FnOnce() -> Status) -> Status {
    let _queries = lock(&QUERIES);
    let forgotten = std::mem::take(&mut *lock(&STREAMS));
    drop(forgotten);
    destroy()
}
