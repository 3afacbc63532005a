//! Compute bursts: the process has every SM while the node says that its neighbours are idle, and keeps to its limit at
//! all other times.
//!
//! MPS's cap is fixed when CUDA starts, so `cap` hides it from the driver. In its place, work is *confined* to a
//! `partition` with the limit's number of SMs: a kernel by `kernels`, and a graph by `graphs`. During a burst, `backlog`
//! keeps the queue of unconfined work short. Work that cannot be confined runs as it is, and is counted.

mod attempt;
mod backlog;
mod cap;
pub mod graphs;
mod kernels;
mod partition;

use std::{
    process,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use self::{attempt::Attempt, backlog::Backlog, kernels::ConfinedStream, partition::Partition};
use crate::{
    SECOND,
    driver::{self, Handle, Result, SUCCESS, Status},
    elf::File,
    lock, now,
    streams::{self, Stream},
};

/// The node renews its permission four times a second, so a burst ends soon if the node hangs.
const PERMISSION_LASTS: u64 = SECOND;
const NO_LIMIT: u32 = 100;

static LIMIT_PERCENT: OnceLock<u32> = OnceLock::new();
/// Where among the GPU's SMs the partition begins, in percent. The node keeps partitions apart with it.
static POSITION: OnceLock<u32> = OnceLock::new();
static BURST_UNTIL: AtomicU64 = AtomicU64::new(0);
static UNCONFINED_LAUNCHES: AtomicU64 = AtomicU64::new(0);
/// Made at the first launch in the primary context.
static PARTITION: Mutex<Attempt<Arc<Partition>>> = Mutex::new(Attempt::NONE);

/// A launch, as functions that make it.
#[derive(Clone, Copy)]
pub enum Work<'a> {
    Kernel {
        as_it_is: &'a dyn Fn() -> Status,
        on_stream: &'a dyn Fn(Handle) -> Status,
    },
    Graph {
        executable: Handle,
        run: &'a dyn Fn(Handle) -> Status,
    },
    /// Never moved. A cooperative launch may need every SM at once.
    Fixed(&'a dyn Fn() -> Status),
}

impl Work<'_> {
    #[inline(always)]
    pub fn run_as_it_is(self) -> Status {
        match self {
            Self::Kernel { as_it_is, .. } | Self::Fixed(as_it_is) => as_it_is(),
            Self::Graph { executable, run } => run(executable),
        }
    }
}

/// What we have for one of the program's streams.
#[derive(Default)]
pub struct StreamState {
    confined: Attempt<ConfinedStream>,
    backlog: Backlog,
}

pub fn start(libcuda: &File) {
    if let Some(limit) = cap::limit_percent()
        && cap::hide_from(libcuda)
    {
        LIMIT_PERCENT.get_or_init(|| limit);
    }
}

/// The percentage that launches must be kept to, outside a burst.
#[inline]
pub fn limit() -> Option<u32> {
    LIMIT_PERCENT.get().copied().filter(|limit| *limit < NO_LIMIT)
}

/// What the node is told first.
pub fn greeting() -> String {
    let position = POSITION.get().map(|position| format!(" {position}")).unwrap_or_default();
    LIMIT_PERCENT.get().map(|limit| format!("burst {limit}{position}\n")).unwrap_or_default()
}

pub fn on_answer(byte: u8) {
    match byte {
        b'b' => BURST_UNTIL.store(now() + PERMISSION_LASTS, Relaxed),
        b'l' => end(),
        128..228 => drop(POSITION.get_or_init(|| u32::from(byte) - 128)),
        _ => {}
    }
}

pub fn end() {
    BURST_UNTIL.store(0, Relaxed);
}

fn is_bursting() -> bool {
    now() < BURST_UNTIL.load(Relaxed)
}

pub fn take_unconfined_launches() -> Option<u64> {
    Some(UNCONFINED_LAUNCHES.swap(0, Relaxed)).filter(|launches| *launches > 0)
}

/// The streams must have been forgotten. The next launch makes a new partition.
pub fn release_partition() {
    graphs::drop_confined_copies();
    *lock(&PARTITION) = Attempt::NONE;
}

pub fn has_partition_in(context: Handle) -> bool {
    lock(&PARTITION).made().is_some_and(|partition| partition.primary == context)
}

/// # Safety
/// `handle` is the stream that the program has passed for `work`.
pub unsafe fn launch(handle: Handle, work: Work, limit: u32) -> Status {
    // SAFETY: as the caller promises.
    unsafe {
        // What is being captured does not run now.
        let Some(Ok(stream)) = (!streams::is_capturing(handle)).then(|| streams::get(handle)) else {
            return work.run_as_it_is();
        };
        let StreamState { confined, backlog } = &mut *lock(&stream.burst);
        let confined = confined.get_or_make(now(), || ConfinedStream::new(&stream, partition_for(&stream, limit)?));
        let may_burst = is_bursting() && backlog.wait_for_room(&stream, is_bursting);
        let (status, was_confined) = match (work, confined) {
            (Work::Graph { executable, run }, Ok(confined)) => {
                graphs::launch(executable, &stream, &confined.partition, !may_burst, run)
            }
            (Work::Kernel { on_stream, .. }, Ok(confined)) if !may_burst && confined.launch(&stream, on_stream) => {
                (SUCCESS, true)
            }
            _ => (work.run_as_it_is(), false),
        };
        if status == SUCCESS && may_burst {
            backlog.add(&stream, matches!(work, Work::Graph { .. }));
        } else if status == SUCCESS && !was_confined && !is_bursting() {
            UNCONFINED_LAUNCHES.fetch_add(1, Relaxed);
        }
        status
    }
}

/// A green context shares its memory with the primary context, and so can run only that one's work.
///
/// # Safety
/// The stream has not been destroyed.
unsafe fn partition_for(stream: &Stream, limit: u32) -> Result<Arc<Partition>> {
    if stream.owners.green != 0 || driver::primary_context()? != stream.owners.context {
        return Err(driver::NOT_SUPPORTED);
    }
    let position = || *POSITION.get_or_init(|| process::id() % 100);
    // SAFETY: the context is that of a stream that has not been destroyed.
    let make = || unsafe { Partition::new(stream.owners.context, limit, position()) }.map(Arc::new);
    lock(&PARTITION).get_or_make(now(), make).cloned()
}
