//! The MPS control daemon: starts a server when a client needs one, answers commands, and logs as NVIDIA's does.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::process::{self, Command, Stdio};
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, kill_process};

use super::log::{log, log_as, log_as_server};
use super::{CONTROL_SOCKET, DaemonCall, PRIVILEGED_SOCKET, ServerInfo, limits, pipe_directory};
use crate::cards::CUDA_VERSION;
use crate::connection::{self, Connection};
use crate::devices;
use crate::protocol::{CudaError, CudaResult, DriverRequest, Id, Pid, ServerStatus};

const PID_FILE: &str = "nvidia-cuda-mps-control.pid";
const LOCK_FILE: &str = "control_lock";
const CLIENT_POLL_INTERVAL: Duration = Duration::from_millis(100);

struct Daemon {
    multi_user: bool,
    state: Mutex<State>,
    /// A real daemon takes one new connection at a time, so a client that hangs there holds up all that follow.
    accepting: Mutex<()>,
}

struct State {
    kernel: Connection,
    thread_percentage: f64,
    server: Option<Server>,
}

#[derive(Clone)]
struct Server {
    pid: Pid,
    user: u32,
    server_info: ServerInfo,
}

/// Serves the pipe directory until told to quit.
pub fn run(multi_user: bool) -> Result<()> {
    let folder = pipe_directory();
    fs::create_dir_all(&folder).with_context(|| format!("creating {}", folder.display()))?;
    let lock = File::create(folder.join(LOCK_FILE))?;
    ensure!(lock.try_lock().is_ok(), "An instance of this daemon is already running");
    let kernel = Connection::to_kernel().context("the simulated driver is not being served")?;
    let state = State { kernel, thread_percentage: limits::thread_percentage().unwrap_or(100.0), server: None };
    let daemon: &Daemon =
        Box::leak(Box::new(Daemon { multi_user, state: Mutex::new(state), accepting: Mutex::new(()) }));

    fs::write(folder.join(PID_FILE), process::id().to_string())?;
    let (control, privileged) = (folder.join(CONTROL_SOCKET), folder.join(PRIVILEGED_SOCKET));
    let listen = |path| connection::listen(path).with_context(|| format!("listening on {}", path.display()));
    let (for_root, for_all) = (listen(&privileged)?, listen(&control)?);
    fs::set_permissions(&privileged, Permissions::from_mode(0o755))?;
    log(format_args!("Starting control daemon using socket {}", control.display()));
    log(format_args!(
        "To connect CUDA applications to this daemon, set env CUDA_MPS_PIPE_DIRECTORY={}",
        folder.display()
    ));
    log(format_args!("CUDA MPS Control binary version: {CUDA_VERSION}"));
    thread::spawn(move || daemon.accept(&for_root, true));
    Ok(daemon.accept(&for_all, false)?)
}

impl Daemon {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder of the lock panics")
    }

    fn accept(&'static self, listener: &UnixListener, privileged: bool) -> io::Result<()> {
        loop {
            let connection = Connection::new(listener.accept()?.0);
            thread::spawn(move || self.serve_connection(connection, privileged));
        }
    }

    fn serve_connection(&'static self, mut connection: Connection, privileged: bool) -> io::Result<()> {
        let (pid, user) = connection.peer()?;
        let mut served_by = None;
        while let Ok(call) = connection.receive() {
            let accepting = self.accepting.lock().expect("no holder of the lock panics");
            let _held_by_a_hanging_client = matches!(call, DaemonCall::NewerClient).then_some(accepting);
            log("Accepting connection...");
            match call {
                DaemonCall::NewerClient => {
                    served_by = self.server_for(pid, user).ok().map(|server| server.pid);
                    // This returns when the client has exited.
                    let _ = connection.receive::<DaemonCall>();
                }
                DaemonCall::NewClient => {
                    let server = self.server_for(pid, user);
                    served_by = server.as_ref().ok().map(|server| server.pid);
                    log_as_server(served_by, format_args!("Client {{PID: {pid}, Context ID: 0}} connected"));
                    connection.send(&server.map(|server| server.server_info))?;
                }
                DaemonCall::NewContext => {
                    log(format_args!("NEW CLIENT {pid} from user {user}: Server already exists"));
                    log_as_server(served_by, format_args!("Client {{PID: {pid}, Context ID: 1}} connected"));
                    log_as_server(served_by, format_args!("Status of client {{PID: {pid}, Context ID: 1}} is ACTIVE"));
                    connection.send(&())?;
                }
                DaemonCall::Command(line) => {
                    log("NEW UI");
                    log(format_args!("Cmd:{line}"));
                    let lines = self.command(&line, privileged);
                    lines.iter().for_each(log);
                    log("UI closed");
                    connection.send(&lines.iter().map(|line| format!("{line}\n")).collect::<String>())?;
                }
            }
        }
        log_as_server(served_by, format_args!("Client process {pid} disconnected"));
        Ok(())
    }

    fn server_for(&'static self, client: Pid, user: u32) -> CudaResult<Server> {
        let can_serve = |server: &Server| self.multi_user || server.user == user;
        let progress = match &self.state().server {
            Some(server) if can_serve(server) => "Server already exists",
            _ => "Server is not ready, push client to pending list",
        };
        log(format_args!("NEW CLIENT {client} from user {user}: {progress}"));
        loop {
            let mut state = self.state();
            match state.server.clone() {
                Some(server) if can_serve(&server) => return Ok(server),
                Some(server) => state.stop_if_idle(&server),
                None => return self.start_server(&mut state, user),
            };
            drop(state);
            thread::sleep(CLIENT_POLL_INTERVAL);
        }
    }

    fn start_server(&'static self, state: &mut State, user: u32) -> CudaResult<Server> {
        let gpus = devices::visible_to_cuda(devices::reachable(state.kernel.request(DriverRequest::Gpus)?));
        let gpus: Vec<_> = gpus.iter().map(|gpu| gpu.index).collect();
        let mut child = Command::new("nvidia-cuda-mps-server")
            .args(self.multi_user.then_some("-multiuser-server"))
            .stdin(Stdio::null())
            .spawn()
            .inspect_err(|error| log(format_args!("Failed to start nvidia-cuda-mps-server from PATH: {error}")))
            .map_err(|_| CudaError::MpsConnectionFailed)?;
        let pid = child.id();
        log_as("Control", pid, format_args!("Starting new server {pid} for user {user}"));
        thread::spawn(move || {
            let _ = child.wait();
            self.state().server.take_if(|server| server.pid == pid);
            log(format_args!("Server {pid} exited with status 0"));
        });
        let adopted = state.kernel.request(DriverRequest::AdoptServer { pid, gpus: gpus.clone() });
        let server = adopted.inspect_err(|_| stop(pid))?;
        log(format_args!("NEW SERVER {pid}: Ready"));
        thread::spawn(move || log_faults(server, pid));
        let server_info = ServerInfo { server, gpus, thread_percentage: state.thread_percentage };
        Ok(state.server.insert(Server { pid, user, server_info }).clone())
    }

    fn command(&'static self, line: &str, privileged: bool) -> Vec<String> {
        let words: Vec<_> = line.split_whitespace().collect();
        let Some(&name) = words.first() else { return Vec::new() };
        if !privileged && (name.starts_with("set_") || ["quit", "start_server", "shutdown_server"].contains(&name)) {
            return vec![format!("Not enough privilege to execute {name} command")];
        }
        let mut state = self.state();
        match words[..] {
            ["get_server_list"] => state.server.iter().map(|server| server.pid.to_string()).collect(),
            ["get_default_active_thread_percentage"] => vec![format!("{:.1}", state.thread_percentage)],
            ["set_default_active_thread_percentage", text] => {
                state.thread_percentage = limits::parse_percentage(text).unwrap_or(state.thread_percentage);
                vec![format!("{:.1}", state.thread_percentage)]
            }
            ["start_server", "-uid", user] if let Ok(user) = user.parse() => {
                if state.server.is_none() {
                    let _ = self.start_server(&mut state, user);
                }
                Vec::new()
            }
            ["get_server_status" | "get_client_list" | "terminate_client" | "shutdown_server", pid, ..] => {
                let server = state.server.clone().filter(|server| pid.parse() == Ok(server.pid));
                let answer = server.and_then(|server| self.server_command(&mut state, server, name, &words[2..]).ok());
                answer.unwrap_or_else(|| vec![format!("Server {pid} not found")])
            }
            ["quit", ref options @ ..] => {
                let timeout = options.get(1).and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
                let server = state.server.clone();
                thread::spawn(move || self.quit(server, timeout));
                Vec::new()
            }
            _ => vec![format!("Unknown command \"{name}\"")],
        }
    }

    fn server_command(
        &'static self,
        state: &mut State,
        server: Server,
        name: &str,
        rest: &[&str],
    ) -> CudaResult<Vec<String>> {
        let status = state.status(&server)?;
        Ok(match (name, rest) {
            ("get_server_status", _) => vec![if status.faulted { "FAULT" } else { "ACTIVE" }.into()],
            ("get_client_list", _) => status.clients.iter().map(Pid::to_string).collect(),
            ("terminate_client", _) => {
                let pid = rest.first().and_then(|pid| pid.parse().ok()).unwrap_or(0);
                if !std::path::Path::new(&format!("/proc/{pid}")).exists() {
                    return Ok(vec![format!("Invalid process {pid}!"), "1".into()]);
                }
                let terminated =
                    state.kernel.request(DriverRequest::TerminateClient { server: server.server_info.server, pid });
                vec![terminated.map_or_else(|error| error as u32, |()| 0).to_string()]
            }
            (_, options) => {
                log(format_args!("Try shutting down server {}, backoff is disabled", server.pid));
                let timeout = options.contains(&"-f").then_some(Duration::ZERO);
                thread::spawn(move || self.shut_down(&server, timeout));
                Vec::new()
            }
        })
    }

    /// Kills the server once its clients have left, or after `timeout`.
    fn shut_down(&self, server: &Server, timeout: Option<Duration>) {
        let mut waited = Duration::ZERO;
        while self.state().server.as_ref().is_some_and(|running| running.pid == server.pid) {
            if timeout.is_some_and(|timeout| waited >= timeout) {
                stop(server.pid);
            } else {
                self.state().stop_if_idle(server);
            }
            thread::sleep(CLIENT_POLL_INTERVAL);
            waited += CLIENT_POLL_INTERVAL;
        }
    }

    fn quit(&self, server: Option<Server>, timeout: Option<Duration>) {
        match server {
            Some(server) => self.shut_down(&server, timeout),
            None => thread::sleep(CLIENT_POLL_INTERVAL),
        }
        for file in [CONTROL_SOCKET, PRIVILEGED_SOCKET, PID_FILE, LOCK_FILE] {
            let _ = fs::remove_file(pipe_directory().join(file));
        }
        log("Exit with status 0");
        process::exit(0);
    }
}

impl State {
    fn status(&mut self, server: &Server) -> CudaResult<ServerStatus> {
        self.kernel.request(DriverRequest::Server { server: server.server_info.server })
    }

    fn stop_if_idle(&mut self, server: &Server) {
        if self.status(server).is_ok_and(|status| status.clients.is_empty()) {
            stop(server.pid);
        }
    }
}

fn log_faults(server: Id, pid: Pid) -> Result<()> {
    let mut kernel = Connection::to_kernel()?;
    for seen in 0.. {
        let blamed: Pid = kernel.request(DriverRequest::NextFault { server, seen })?;
        log_as("Server", pid, format_args!("Client {{PID: {blamed}, Context: 1}} encountered a fatal GPU error."));
        log_as("Server", pid, "Server is handling a fatal GPU error.");
    }
    Ok(())
}

fn stop(server: Pid) {
    if let Some(pid) = rustix::process::Pid::from_raw(server.cast_signed()) {
        let _ = kill_process(pid, Signal::KILL);
    }
}
