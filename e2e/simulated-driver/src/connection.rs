//! Sends and receives lines of JSON on a Unix socket, and finds the socket of the simulated kernel driver.

use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::net::SendFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::{CudaError, CudaResult, DriverRequest, Pid};

/// The kernel's socket within a driver's folder. It lies beside the libraries, so it goes wherever they are mounted.
pub const KERNEL_SOCKET: &str = "lib64/simulated-gpu.sock";

/// The driver's folder, from the real path of the library or program that holds this code.
pub fn own_driver() -> io::Result<&'static Path> {
    own_file()?.ancestors().nth(2).ok_or_else(|| io::Error::other("this file lies in no driver's folder"))
}

/// The real path of the library or program that holds this code.
pub fn own_file() -> io::Result<&'static Path> {
    static FILE: OnceLock<Option<PathBuf>> = OnceLock::new();
    let find = || {
        let address = (&raw const ANCHOR).addr();
        let maps = fs::read_to_string("/proc/self/maps").ok()?;
        maps.lines().find_map(|line| {
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
            Some(PathBuf::from(&line[line.find('/').filter(|_| range.contains(&address))?..]))
        })
    };
    FILE.get_or_init(find).as_deref().ok_or_else(|| io::Error::other("/proc/self/maps does not name this file"))
}

/// Constant data is mapped from its file, so its address leads to the file's name.
static ANCHOR: u8 = 1;

/// Listens for callers of any user, in place of a socket that an earlier daemon left.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

pub struct Connection(BufReader<UnixStream>);

impl Connection {
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    pub fn connect(path: &Path) -> io::Result<Self> {
        UnixStream::connect(path).map(Self::new)
    }

    pub fn to_kernel() -> io::Result<Self> {
        Self::connect(&own_driver()?.join(KERNEL_SOCKET))
    }

    /// The PID and user of the other end.
    pub fn peer(&self) -> io::Result<(Pid, u32)> {
        let peer = rustix::net::sockopt::socket_peercred(self)?;
        Ok((peer.pid.as_raw_nonzero().get().cast_unsigned(), peer.uid.as_raw()))
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        let mut rest = &line[..];
        while !rest.is_empty() {
            // A library must not raise SIGPIPE in the program that loaded it.
            rest = &rest[rustix::io::retry_on_intr(|| rustix::net::send(&*self, rest, SendFlags::NOSIGNAL))?..];
        }
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }

    pub fn exchange<T: DeserializeOwned>(&mut self, message: &impl Serialize) -> io::Result<T> {
        self.send(message)?;
        self.receive()
    }

    /// Sends a request to the kernel driver. If that is not running, the result is CUDA's unknown error.
    pub fn request<T: DeserializeOwned>(&mut self, request: DriverRequest) -> CudaResult<T> {
        self.exchange(&request).unwrap_or(Err(CudaError::Unknown))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }
}
