//! The library that `CUDA_INJECTION64_PATH` names in a share container. CUDA calls it once, as the process starts CUDA
//! and before it connects to MPS.
//!
//! It connects to `GPUSHARE_START_SOCKET` and does as the node says; `node/src/start_socket.rs` has the protocol. If
//! the node does not answer, it asks again for `GPUSHARE_START_RETRY_SECONDS`, and then the process goes on as if the
//! library were not there. By then the keeper has freed the memory of the processes that ended before this one.
//!
//! It then loads the library of `cuda-shim/`, unless all that it does is turned off.
//!
//! It must load in any image from glibc 2.17 on, so it calls only old libc functions, and has no path that allocates
//! through Rust or panics: either would link in the standard library and newer symbols with it.

mod shim;

use std::{
    ffi::{CStr, c_int},
    mem,
};

const WAIT: u8 = b'w';
const LEAVE_MPS: u8 = b'l';
/// The node sends `WAIT` every second.
const SILENCE_LIMIT: libc::timeval = libc::timeval { tv_sec: 3, tv_usec: 0 };
const RETRY_MICROSECONDS: u32 = 100_000;

// Nothing here unwinds, but the standard library's unwind tables point at its panic machinery and so keep it linked.
// This overrides that weak pointer. (`panic = "abort"` cannot be set for one crate of a workspace.)
std::arch::global_asm!(
    ".pushsection .rodata.gpushare_no_personality, \"a\"",
    ".balign 8",
    ".globl DW.ref.rust_eh_personality",
    ".hidden DW.ref.rust_eh_personality",
    "DW.ref.rust_eh_personality: .8byte 0",
    ".popsection",
);

/// CUDA fixes the name. The result 1 means success.
#[unsafe(export_name = "InitializeInjection")]
extern "C" fn on_cuda_start() -> c_int {
    // SAFETY: the names are C strings, and so is each value that is not null.
    unsafe {
        let path = libc::getenv(c"GPUSHARE_START_SOCKET".as_ptr());
        let seconds = libc::getenv(c"GPUSHARE_START_RETRY_SECONDS".as_ptr());
        let (began, seconds) = (now(), if seconds.is_null() { 0 } else { libc::atol(seconds) });
        while !path.is_null() && !ask(CStr::from_ptr(path)) && seconds > 0 && now().wrapping_sub(began) <= seconds {
            libc::usleep(RETRY_MICROSECONDS);
        }
    }
    shim::load_if_wanted();
    1
}

/// Whole seconds on a clock that is never set.
fn now() -> libc::time_t {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    time.tv_sec
}

/// Does as the node says. Returns whether it has answered.
fn ask(path: &CStr) -> bool {
    // SAFETY: the socket is ours until it is closed. The variable that is set exists already, so glibc replaces one
    // pointer and other threads can go on reading the environment.
    unsafe {
        let socket = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        if socket < 0 {
            return false;
        }
        let answer = if connect(socket, path) { answer(socket) } else { None };
        if answer == Some(LEAVE_MPS) {
            copy_to_stderr(socket);
            libc::setenv(c"CUDA_MPS_PIPE_DIRECTORY".as_ptr(), c"/run/gpushare/no-mps".as_ptr(), 1);
        }
        libc::close(socket);
        answer.is_some()
    }
}

fn connect(socket: c_int, path: &CStr) -> bool {
    let mut address = libc::sockaddr_un { sun_family: libc::AF_UNIX as libc::sa_family_t, sun_path: [0; _] };
    address.sun_path.iter_mut().zip(path.to_bytes()).for_each(|(to, from)| *to = *from as libc::c_char);
    let limit = SILENCE_LIMIT;
    // SAFETY: each pointer comes with the size of what it points to.
    unsafe {
        // The limit for sending also bounds `connect`, when the node's queue of connections is full.
        let set_limit = |option| {
            libc::setsockopt(socket, libc::SOL_SOCKET, option, (&raw const limit).cast(), mem::size_of_val(&limit) as _)
                == 0
        };
        set_limit(libc::SO_RCVTIMEO)
            && set_limit(libc::SO_SNDTIMEO)
            && libc::connect(socket, (&raw const address).cast(), mem::size_of_val(&address) as _) == 0
    }
}

/// The first byte that is not `WAIT`.
fn answer(socket: c_int) -> Option<u8> {
    // A signal starts the socket's own time limit afresh, so frequent ones could keep it from ever passing.
    let mut last_heard = now();
    loop {
        let mut byte = 0u8;
        // SAFETY: the buffer has the one byte that is asked for.
        match unsafe { libc::read(socket, (&raw mut byte).cast(), 1) } {
            1 if byte == WAIT => last_heard = now(),
            1 => return Some(byte),
            -1 if is_interrupted() && now().wrapping_sub(last_heard) <= SILENCE_LIMIT.tv_sec => {}
            _ => return None,
        }
    }
}

fn is_interrupted() -> bool {
    // SAFETY: the location is this thread's `errno`.
    unsafe { *libc::__errno_location() == libc::EINTR }
}

/// The node sends the line together with its answer.
fn copy_to_stderr(socket: c_int) {
    let mut line = [0u8; 1024];
    // SAFETY: no more is read than the buffer takes, and no more is written than was read.
    unsafe {
        if let Ok(length) = usize::try_from(libc::read(socket, line.as_mut_ptr().cast(), line.len())) {
            libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), length);
        }
    }
}
