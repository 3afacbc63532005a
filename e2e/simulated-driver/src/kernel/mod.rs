//! The daemon that stands in for NVIDIA's kernel driver. It applies requests to the `machine`, and tells it when a
//! process exits or a context's last descriptor closes.

mod machine;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, pidfd_open};

use self::machine::Machine;
use crate::connection::{self, Connection, KERNEL_SOCKET};
use crate::protocol::{CudaError, CudaResult, DriverRequest, Events, Id, Limits, Pid};
use crate::{devices, install};

/// How often the descriptors of a dead client are checked while someone holds them.
const RELEASE_POLL_INTERVAL: Duration = Duration::from_millis(20);

struct KernelDriver {
    machine: Mutex<Machine>,
    changed: Condvar,
}

/// Serves the driver in this folder for ever. PIDs are reported as this process sees them.
pub fn serve(driver: &Path) -> Result<()> {
    let machine = Machine::new(install::installed_cards(driver)?);
    let kernel = Arc::new(KernelDriver { machine: Mutex::new(machine), changed: Condvar::new() });
    let socket = driver.join(KERNEL_SOCKET);
    ensure!(Connection::connect(&socket).is_err(), "{} is already being served", driver.display());
    let listener = connection::listen(&socket).with_context(|| format!("listening on {}", socket.display()))?;
    loop {
        let connection = Connection::new(listener.accept()?.0);
        let kernel = Arc::clone(&kernel);
        thread::spawn(move || Session::run(kernel, connection));
    }
}

impl KernelDriver {
    fn machine(&self) -> MutexGuard<'_, Machine> {
        let mut machine = self.machine.lock().expect("no holder of the lock panics");
        machine.advance(Instant::now());
        machine
    }

    fn wait_for_xid(&self, from: usize, gpus: &[usize], timeout: Duration) -> Events {
        let none_yet = |machine: &mut Machine| machine.events(from, gpus).xid.is_none();
        let waited = self.changed.wait_timeout_while(self.machine(), timeout, none_yet);
        waited.expect("no holder of the lock panics").0.events(from, gpus)
    }

    fn wait_for_fault(&self, server: Id, seen: usize) -> CudaResult<Pid> {
        let mut machine = self.machine();
        loop {
            match machine.blamed(server, seen)? {
                Some(pid) => return Ok(pid),
                None => machine = self.changed.wait(machine).expect("no holder of the lock panics"),
            }
        }
    }
}

/// One connection, and what must be undone when it closes or its process exits.
struct Session {
    kernel: Arc<KernelDriver>,
    connection: Connection,
    pid: Pid,
    client: Option<Id>,
    contexts: Vec<(Id, File)>,
    servers: Vec<Id>,
}

impl Session {
    fn run(kernel: Arc<KernelDriver>, connection: Connection) -> io::Result<()> {
        let (pid, _) = connection.peer()?;
        let process = watch(pid)?;
        let mut session = Self { kernel, connection, pid, client: None, contexts: Vec::new(), servers: Vec::new() };
        while session.has_request(&process) && session.handle_request().is_ok() {}
        session.close();
        Ok(())
    }

    /// False once the process has exited, even if a child of it keeps the socket open.
    fn has_request(&self, process: &OwnedFd) -> bool {
        let mut both = [PollFd::new(process, PollFlags::IN), PollFd::new(&self.connection, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut both, None)).is_ok() && both[0].revents().is_empty()
    }

    fn handle_request(&mut self) -> io::Result<()> {
        let request = self.connection.receive()?;
        let kernel = Arc::clone(&self.kernel);
        let may_fault = matches!(request, DriverRequest::Inject { .. } | DriverRequest::Launch { fault: Some(_), .. });
        macro_rules! reply {
            ($answer:expr) => {{
                let answer: CudaResult<_> = $answer;
                if may_fault {
                    kernel.changed.notify_all();
                }
                self.connection.send(&answer)
            }};
        }
        match request {
            DriverRequest::Gpus => reply!(Ok(kernel.machine().snapshots())),
            DriverRequest::Events { from, gpus, timeout } => reply!(Ok(kernel.wait_for_xid(from, &gpus, timeout))),
            DriverRequest::Inject { gpu, injection } => reply!(kernel.machine().inject(gpu, injection)),
            DriverRequest::Attach { server } => {
                reply!(kernel.machine().attach(self.pid, server).map(|client| self.client = Some(client)))
            }
            DriverRequest::CreateContext { gpu, descriptor, limits } => {
                reply!(self.create_context(gpu, descriptor, limits))
            }
            DriverRequest::DestroyContext { context } => {
                self.contexts.retain(|&(id, _)| id != context);
                kernel.machine().destroy_context(context);
                reply!(Ok(()))
            }
            DriverRequest::Allocated { context, bytes } => reply!(kernel.machine().set_allocated(context, bytes)),
            DriverRequest::FreeMemory { context } => reply!(kernel.machine().free_memory(context)),
            DriverRequest::Launch { context, lasts, fault } => reply!(kernel.machine().launch(context, lasts, fault)),
            DriverRequest::Pending { context } => reply!(kernel.machine().pending(context)),
            DriverRequest::AdoptServer { pid, gpus } => reply!(self.adopt_server(pid, gpus)),
            DriverRequest::Server { server } => reply!(kernel.machine().server_status(server)),
            DriverRequest::NextFault { server, seen } => reply!(kernel.wait_for_fault(server, seen)),
            DriverRequest::TerminateClient { server, pid } => reply!(kernel.machine().terminate_client(server, pid)),
        }
    }

    fn create_context(&mut self, gpu: usize, descriptor: i32, limits: Limits) -> CudaResult<Id> {
        let client = self.client.ok_or(CudaError::NotInitialized)?;
        let node = File::open(format!("/proc/{}/fd/{descriptor}", self.pid)).map_err(|_| CudaError::Unknown)?;
        let context = self.kernel.machine().create_context(client, gpu, limits)?;
        self.contexts.push((context, node));
        Ok(context)
    }

    fn adopt_server(&mut self, pid: Pid, gpus: Vec<usize>) -> CudaResult<Id> {
        let process = watch(pid).map_err(|_| CudaError::MpsConnectionFailed)?;
        let server = self.kernel.machine().start_server(pid, gpus)?;
        self.servers.push(server);
        let kernel = Arc::clone(&self.kernel);
        thread::spawn(move || {
            let _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], None));
            kernel.machine().server_exited(server);
            kernel.changed.notify_all();
        });
        Ok(server)
    }

    fn close(mut self) {
        for &server in &self.servers {
            self.kernel.machine().server_exited(server);
        }
        let Some(client) = self.client else { return };
        self.kernel.machine().client_exited(client);
        while !self.contexts.is_empty() {
            for (context, _) in self.contexts.extract_if(.., |(context, node)| !devices::is_claimed(node, *context)) {
                self.kernel.machine().descriptors_closed(context);
                self.kernel.changed.notify_all();
            }
            thread::sleep(RELEASE_POLL_INTERVAL);
        }
    }
}

/// A descriptor that becomes readable when the process exits.
fn watch(pid: Pid) -> io::Result<OwnedFd> {
    let pid = rustix::process::Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::InvalidInput)?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}
