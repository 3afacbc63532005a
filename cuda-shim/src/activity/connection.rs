//! The connection to the node's activity socket. No call here waits for the node, and none raises SIGPIPE.

use std::{
    os::fd::{AsRawFd, OwnedFd},
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicI32, Ordering::SeqCst},
    },
    time::Duration,
};

use rustix::{
    event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll},
    io::{self, Errno},
    net::{self, AddressFamily, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType},
};

use crate::{lock, lock_at_exit, now};

/// The socket's number, for a forked child, which may take no lock.
static DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);

/// Otherwise the child would keep the connection open after its parent's death.
pub fn close_in_child() {
    // SAFETY: a child never uses the connection, so nothing else closes the descriptor.
    unsafe { libc::close(DESCRIPTOR.swap(-1, SeqCst)) };
}

pub struct Connection {
    address: SocketAddrUnix,
    socket: Mutex<Option<Arc<OwnedFd>>>,
    wake: OwnedFd,
}

impl Connection {
    pub fn new(path: PathBuf) -> Option<Self> {
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?;
        Some(Self { address: SocketAddrUnix::new(path).ok()?, socket: Mutex::new(None), wake })
    }

    pub fn is_open(&self) -> bool {
        lock(&self.socket).is_some()
    }

    pub fn can_send_at_exit(&self) -> bool {
        lock_at_exit(&self.socket).is_some()
    }

    /// Tries to connect, and sends `greeting` before anything else.
    pub fn open(&self, greeting: impl FnOnce() -> String) {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let Ok(socket) = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None) else { return };
        DESCRIPTOR.store(socket.as_raw_fd(), SeqCst);
        if net::connect(&socket, &self.address).is_err() {
            return DESCRIPTOR.store(-1, SeqCst);
        }
        write(lock(&self.socket).insert(Arc::new(socket)), &greeting());
    }

    /// `message` is called with the connection locked, whether or not it is open.
    pub fn send(&self, message: impl FnOnce() -> String) {
        let socket = lock(&self.socket);
        let message = message();
        socket.iter().for_each(|socket| write(socket, &message));
    }

    /// Makes `receive` return.
    pub fn wake(&self) {
        let _ = io::write(&self.wake, &1u64.to_ne_bytes());
    }

    /// Waits for bytes from the node, for `wake` or for the deadline. Returns whether the connection is open.
    pub fn receive(&self, deadline: Option<u64>, on_byte: impl Fn(u8)) -> bool {
        let socket = lock(&self.socket).clone();
        let left = deadline.and_then(|at| Timespec::try_from(Duration::from_nanos(at.saturating_sub(now()))).ok());
        let watched = [&self.wake, socket.as_deref().unwrap_or(&self.wake)];
        let mut watched = watched.map(|descriptor| PollFd::new(descriptor, PollFlags::IN));
        let _ = poll(&mut watched, left.as_ref());
        let [is_woken, is_readable] = watched.map(|each| !each.revents().is_empty());
        let mut bytes = [0; 4096];
        if is_woken {
            let _ = io::read(&self.wake, &mut bytes);
        }
        let Some(socket) = &socket else { return false };
        match if is_readable { io::read(socket, &mut bytes) } else { Err(Errno::AGAIN) } {
            Ok(length @ 1..) => bytes[..length].iter().copied().for_each(on_byte),
            Err(Errno::AGAIN) => {}
            _ => {
                DESCRIPTOR.store(-1, SeqCst);
                *lock(&self.socket) = None;
                return false;
            }
        }
        true
    }
}

/// A node that has missed a message must not go on believing the one before, so a failure ends the connection.
fn write(socket: &OwnedFd, message: &str) {
    if net::send(socket, message.as_bytes(), SendFlags::NOSIGNAL) != Ok(message.len()) {
        let _ = net::shutdown(socket, Shutdown::Both);
    }
}
