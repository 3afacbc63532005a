//! Keeps a forked child free of the locks that we take.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
};

static IS_CHILD: AtomicBool = AtomicBool::new(false);
static FORKS: AtomicUsize = AtomicUsize::new(0);
static BUSY_THREADS: AtomicUsize = AtomicUsize::new(0);

/// Returns whether it could.
pub fn register_handlers() -> bool {
    extern "C" fn before() {
        FORKS.fetch_add(1, SeqCst);
        while !is_child() && BUSY_THREADS.load(SeqCst) > 0 {
            thread::yield_now();
        }
    }
    extern "C" fn in_parent() {
        FORKS.fetch_sub(1, SeqCst);
    }
    extern "C" fn in_child() {
        IS_CHILD.store(true, SeqCst);
        crate::activity::connection::close_in_child();
    }
    // SAFETY: the handlers only use atomics and `close`, and this library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) == 0 }
}

/// A child cannot use CUDA, so there we only pass calls on.
pub fn is_child() -> bool {
    IS_CHILD.load(SeqCst)
}

/// Does `work` unless a fork has begun, and has any new fork wait for it. A child would never be given back the lock of
/// `dl_iterate_phdr`, and would hang in `dlopen`.
pub fn between_forks(work: impl FnOnce()) {
    BUSY_THREADS.fetch_add(1, SeqCst);
    if FORKS.load(SeqCst) == 0 {
        work();
    }
    BUSY_THREADS.fetch_sub(1, SeqCst);
}
