//! Running other programs. Standard input and output belong to the user's command, so nothing here touches them.

use std::{
    fmt::Display,
    fs,
    path::Path,
    process::{Command, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, ScopedJoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

/// A `Command` from a program and arguments of mixed types.
macro_rules! cmd {
    ($program:expr $(, $arg:expr)* $(,)?) => {{
        let mut command = std::process::Command::new(&$program);
        command.stdin(std::process::Stdio::null())$(.arg(&$arg))*;
        command
    }};
}
pub(crate) use cmd;

pub trait Run {
    /// Runs it quietly and returns its output; an error holds all that it printed.
    fn read(&mut self) -> Result<String>;
    /// Runs it with all of its output on our standard error.
    fn show(&mut self) -> Result<()>;
}

impl Run for Command {
    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::piped()).output().with_context(|| cannot_start(self))?;
        let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        ensure!(output.status.success(), "`{}` failed ({})\n{out}{err}", words(self), output.status);
        Ok(out.into_owned())
    }

    fn show(&mut self) -> Result<()> {
        let status = self.stdout(std::io::stderr()).status().with_context(|| cannot_start(self))?;
        ensure!(status.success(), "`{}` failed ({status})", words(self));
        Ok(())
    }
}

fn cannot_start(command: &Command) -> String {
    format!("cannot start {}; is it installed?", command.get_program().display())
}

fn words(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

/// `from | to`
pub fn pipe(from: &mut Command, to: &mut Command) -> Result<()> {
    let mut source = from.stdout(Stdio::piped()).spawn().with_context(|| cannot_start(from))?;
    let read = to.stdin(source.stdout.take().context("no pipe")?).read();
    // The command holds the pipe open, which would block a source whose reader has failed.
    to.stdin(Stdio::null());
    let status = source.wait()?;
    read?;
    ensure!(status.success(), "`{}` failed ({status})", words(from));
    Ok(())
}

pub fn progress(step: impl Display) {
    eprintln!("==> {step}");
}

/// Generous, because a machine that compiles meanwhile can be many times slower than an idle one.
pub static WAIT_TIMEOUT: LazyLock<Duration> =
    LazyLock::new(|| Duration::from_secs(timeout_setting().and_then(|seconds| seconds.parse().ok()).unwrap_or(300)));

/// The seconds that the user allows for each wait. The second variable is the name that release 0.1 documented.
pub fn timeout_setting() -> Option<String> {
    ["GPUSHARE_TIMEOUT", "GPUSHARE_PATIENCE"].iter().find_map(|name| std::env::var(name).ok())
}

/// Retries `attempt`, with back-off, until it succeeds or [`WAIT_TIMEOUT`] has passed.
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt() {
            Err(_) if began.elapsed() < *WAIT_TIMEOUT => {
                thread::sleep((began.elapsed() / 4).clamp(Duration::from_millis(20), Duration::from_millis(500)));
            }
            result => return result.with_context(|| format!("gave up waiting for {what}")),
        }
    }
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Records that a signal to stop was caught, so that no further suite starts.
pub fn interrupt() {
    INTERRUPTED.store(true, Ordering::Relaxed);
}

pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

pub fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Writes a file, and the folders above it.
pub fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
    let path = path.as_ref();
    fs::create_dir_all(path.parent().context("no folder")?)
        .and_then(|()| fs::write(path, contents))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Copies a file or a folder to the path `to`, following links.
pub fn copy(from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
    let (from, to) = (from.as_ref(), to.as_ref());
    fs::create_dir_all(to.parent().context("no folder")?)?;
    cmd!("cp", "-RLT", "--preserve=mode,timestamps", from, to).read().map(drop)
}
