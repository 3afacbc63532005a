//! Keeps the streams on which the program has launched work. `queries` asks the driver whether they still have some.

pub mod queries;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use crate::{
    burst::StreamState,
    driver::{self, Event, Handle, LEGACY_STREAM, NOT_READY, PER_THREAD_STREAM, Result, output},
    lock,
};

/// A default stream has the same handle in every context, and the per-thread one in every thread.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub struct StreamId {
    handle: Handle,
    context: Handle,
    thread: libc::pthread_t,
}

impl StreamId {
    #[inline]
    fn of(handle: Handle) -> Self {
        // SAFETY: neither call has a precondition.
        unsafe {
            let current = || output(|context| driver::cuCtxGetCurrent(context)).unwrap_or(0);
            let context = if handle <= PER_THREAD_STREAM { current() } else { 0 };
            Self { handle, context, thread: if handle == PER_THREAD_STREAM { libc::pthread_self() } else { 0 } }
        }
    }

    /// An address that no other stream has: its own, or its context's if it is the legacy stream. Otherwise 0.
    #[inline]
    fn address(self) -> usize {
        match self.handle {
            LEGACY_STREAM => self.context,
            PER_THREAD_STREAM => 0,
            handle => handle,
        }
    }
}

/// The contexts and the thread whose end is a stream's end.
#[derive(Clone)]
pub struct Owners {
    pub context: Handle,
    /// 0 unless `context` is a green context.
    pub green: Handle,
    /// The context in which we query. A green one may be current on only one thread, so for that it is the primary one.
    parent: Handle,
    /// Only for a per-thread stream.
    thread: Option<Weak<()>>,
}

impl Owners {
    /// # Safety
    /// The stream has not been destroyed.
    unsafe fn of(handle: Handle) -> Result<Self> {
        thread_local! {
            static THREAD: Arc<()> = Arc::default();
        }
        // SAFETY: as the caller promises.
        let (context, green) = unsafe {
            let green = output(|green| driver::cuStreamGetGreenCtx(handle, green)).unwrap_or(0);
            (output(|context| driver::cuStreamGetCtx(handle, context))?, green)
        };
        let parent = if green == 0 { context } else { driver::primary_context()? };
        let thread = (handle == PER_THREAD_STREAM).then(|| THREAD.try_with(Arc::downgrade).unwrap_or_default());
        Ok(Self { context, green, parent, thread })
    }

    fn include(&self, context: Handle) -> bool {
        [self.context, self.green, self.parent].contains(&context)
    }

    fn thread_has_exited(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| thread.strong_count() == 0)
    }
}

pub struct Stream {
    pub id: StreamId,
    pub handle: Handle,
    pub owners: Owners,
    pub burst: Mutex<StreamState>,
    may_have_work: AtomicBool,
    /// Recorded after each launch on a default stream that no other thread can query.
    last_launch: Option<Event>,
}

impl Stream {
    /// # Safety
    /// The stream has not been destroyed, and nothing is being captured.
    unsafe fn has_work(&self) -> bool {
        if !self.may_have_work.swap(false, SeqCst) {
            return false;
        }
        AWAITS_QUERY.store(NO_STREAM, SeqCst);
        // SAFETY: as the caller promises.
        let answer = unsafe {
            driver::in_context(self.owners.parent, || match &self.last_launch {
                Some(event) => Ok(event.is_pending()),
                None => Ok(driver::cuStreamQuery(self.handle) == Err(NOT_READY)),
            })
        };
        self.may_have_work.fetch_or(answer == Ok(true), SeqCst);
        answer == Ok(true)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        AWAITS_QUERY.store(NO_STREAM, SeqCst);
    }
}

static STREAMS: Mutex<BTreeMap<StreamId, Arc<Stream>>> = Mutex::new(BTreeMap::new());

/// The address of the last stream that was given work. It is set before `may_have_work` is set, and cleared after that
/// flag is cleared but before the query. So a query of the stream follows any launch after which it is still set. It is
/// also cleared when a stream is dropped, since another may get the same address.
static AWAITS_QUERY: AtomicUsize = AtomicUsize::new(NO_STREAM);
const NO_STREAM: usize = usize::MAX;

/// Whether a query will find the work that has just been launched, even if the launch is not recorded.
#[inline]
pub fn awaits_query(handle: Handle) -> bool {
    StreamId::of(handle).address() == AWAITS_QUERY.load(SeqCst)
}

/// # Safety
/// `handle` is a stream that the program is launching on.
pub unsafe fn get(handle: Handle) -> Result<Arc<Stream>> {
    let id = StreamId::of(handle);
    if let Some(stream) = lock(&STREAMS).get(&id) {
        return Ok(stream.clone());
    }
    queries::stop_at_exit();
    // SAFETY: as the caller promises.
    let (owners, last_launch) = unsafe {
        // Some questions about a stream break its capture, and what is being captured does not run now.
        if is_capturing(handle) {
            return Err(NOT_READY);
        }
        let owners = Owners::of(handle)?;
        let needs_event = handle == PER_THREAD_STREAM || (handle == LEGACY_STREAM && owners.green != 0);
        let last_launch = needs_event.then(|| Event::new(owners.context)).transpose()?;
        (owners, last_launch)
    };
    let stream = Stream { id, handle, owners, burst: Mutex::default(), may_have_work: false.into(), last_launch };
    Ok(lock(&STREAMS).entry(id).or_insert(Arc::new(stream)).clone())
}

/// Dropping them calls the driver, which must not happen while launches wait for the map.
fn remove(is_removed: impl Fn(&Stream) -> bool) -> Vec<Arc<Stream>> {
    lock(&STREAMS).extract_if(.., |_, stream| is_removed(stream)).map(|(_, stream)| stream).collect()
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
        match &stream.last_launch {
            Some(event) if !is_capturing(handle) => drop(event.record(handle)),
            Some(_) => {}
            None => AWAITS_QUERY.store(stream.id.address(), SeqCst),
        }
        stream.may_have_work.store(true, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The simulated driver never gives two streams the same handle, as a real one does.
    #[test]
    fn a_launch_must_be_recorded_after_a_query_and_after_the_stream_is_forgotten() {
        let (handle, owners) = (0x1000, Owners { context: 0x2000, green: 0, parent: 0x2000, thread: None });
        let id = StreamId::of(handle);
        let stream =
            Stream { id, handle, owners, burst: Mutex::default(), may_have_work: false.into(), last_launch: None };
        lock(&STREAMS).insert(id, Arc::new(stream));
        for end in [|| assert_eq!(queries::have_work(), Some(false)), || drop(remove(|_| true))] {
            // SAFETY: no driver is loaded.
            unsafe { on_launch(handle) };
            assert!(awaits_query(handle) && !awaits_query(0x3000) && !awaits_query(PER_THREAD_STREAM));
            end();
            assert!(!awaits_query(handle));
        }
    }
}
