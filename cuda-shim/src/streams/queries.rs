//! Asks the driver whether launched work has yet to finish.
//!
//! A query breaks a graph capture, and crashes on a stream or context that has been destroyed. So those calls of the
//! program, and its exit, never overlap with one.

use std::{
    collections::BTreeMap,
    sync::{
        Mutex, Once,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use super::{Owners, STREAMS, StreamId, is_capturing, remove};
use crate::{
    activity,
    driver::{self, Event, Handle, SUCCESS, Status},
    fork, lock, lock_at_exit,
};

struct Queries {
    /// The streams on which a capture has begun.
    captures: BTreeMap<StreamId, Option<Owners>>,
    /// An event after the work of each stream that was destroyed before that had finished.
    unfinished: Vec<(Owners, Event)>,
}

/// Held during a query. Launches never take it.
static QUERIES: Mutex<Queries> = Mutex::new(Queries { captures: BTreeMap::new(), unfinished: Vec::new() });
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Handlers run in the reverse of the order in which they were registered, so this one runs before CUDA's.
pub(super) fn stop_at_exit() {
    extern "C" fn stop() {
        if !fork::is_child() {
            IS_EXITING.store(true, SeqCst);
            drop(lock_at_exit(&QUERIES));
            activity::on_exit();
        }
    }
    static ONCE: Once = Once::new();
    // SAFETY: this library is never unloaded.
    ONCE.call_once(|| unsafe {
        libc::atexit(stop);
    });
}

/// None while that cannot be asked. It does not wait for the program, since its thread must also be able to end a burst.
pub fn have_work() -> Option<bool> {
    let mut queries = QUERIES.try_lock().ok()?;
    queries.captures.retain(|_, owners| !owners.as_ref().is_some_and(Owners::thread_has_exited));
    if IS_EXITING.load(SeqCst) || !queries.captures.is_empty() {
        return None;
    }
    // SAFETY: all is forgotten before its stream or context is destroyed, and that needs the lock that we hold.
    unsafe {
        queries
            .unfinished
            .retain(|(owners, end)| driver::in_context(owners.parent, || Ok(end.is_pending())) == Ok(true));
        let streams: Vec<_> = lock(&STREAMS).values().filter(|each| each.may_have_work.load(SeqCst)).cloned().collect();
        let with_work = streams.iter().filter(|stream| stream.has_work()).count();
        remove(|stream| stream.owners.thread_has_exited() && !stream.may_have_work.load(SeqCst));
        Some(with_work + queries.unfinished.len() > 0)
    }
}

/// # Safety
/// `handle` is the stream that the program has passed to `begin`.
pub unsafe fn begin_capture(handle: Handle, begin: impl FnOnce() -> Status) -> Status {
    let mut queries = lock(&QUERIES);
    // SAFETY: as the caller promises.
    let owners = unsafe { Owners::of(handle) }.ok();
    let status = begin();
    if status == SUCCESS {
        queries.captures.insert(StreamId::of(handle), owners);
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
    if queries.captures.contains_key(&id) && !unsafe { is_capturing(handle) } {
        queries.captures.remove(&id);
    }
    status
}

pub fn destroy_stream(handle: Handle, destroy: impl FnOnce() -> Status) -> Status {
    let (mut queries, id) = (lock(&QUERIES), StreamId::of(handle));
    let stream = lock(&STREAMS).remove(&id);
    // SAFETY: a stream that we know has not been destroyed.
    unsafe {
        if let Some(stream) = stream.filter(|stream| queries.captures.is_empty() && stream.has_work())
            && let Ok(end) = Event::new(stream.owners.context)
            && end.record(handle).is_ok()
        {
            queries.unfinished.push((stream.owners.clone(), end));
        }
    }
    let status = destroy();
    queries.captures.remove(&id);
    status
}

/// Forgets all that we have in a context or a green context, and has `destroy` destroy it.
pub fn destroy_context(context: Handle, destroy: impl FnOnce() -> Status) -> Status {
    let mut queries = lock(&QUERIES);
    remove(|stream| stream.owners.include(context));
    queries.unfinished.retain(|(owners, _)| !owners.include(context));
    let status = destroy();
    if status == SUCCESS {
        queries.forget_captures(context);
    }
    status
}

/// The same for a call that may end the primary context. After a fatal error the driver may not say which context that
/// is, so every stream is forgotten. Those that live on return with their next launch.
pub fn end_primary_context(end: impl FnOnce() -> Status) -> Status {
    let mut queries = lock(&QUERIES);
    remove(|_| true);
    queries.unfinished.clear();
    let primary = (!queries.captures.is_empty()).then(driver::primary_context);
    let status = end();
    if let Some(Ok(primary)) = primary
        && driver::primary_context().is_err()
    {
        queries.forget_captures(primary);
    }
    status
}

impl Queries {
    fn forget_captures(&mut self, context: Handle) {
        self.captures.retain(|_, owners| !owners.as_ref().is_some_and(|owners| owners.include(context)));
    }
}
