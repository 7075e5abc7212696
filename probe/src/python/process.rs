//! `reference` as a long-lived child process. Messages are JSON lines on a socket, and matrices pass through a file.
//!
//! Neither has a name, and the child ends when the socket closes. So however `probe` ends, nothing is left behind.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use anyhow::{Context, Result, bail};
use layerbisect_explain::Matrix;
use layerbisect_server::KEY_VARIABLES;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{INSTALL, PROGRAM};

pub struct Process {
    child: Child,
    socket: BufReader<UnixStream>,
    file: File,
}

impl Process {
    /// `mode` is the flag that says what it serves, and `need` what it is wanted for.
    pub fn start(mode: &str, need: &str) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let file = tempfile::tempfile().context("cannot make a temporary file; check TMPDIR")?;
        let mut command = Command::new(super::program());
        command.arg(mode).stdin(OwnedFd::from(theirs)).stdout(file.try_clone()?);
        // A checkpoint's own code may run there.
        KEY_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
        let child = command.spawn().map_err(|error| super::not_started(&error, need))?;
        Ok(Self { child, socket: BufReader::new(ours), file })
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        self.socket.get_mut().write_all(line.as_bytes()).or_else(|_| self.died())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        if !matches!(self.socket.read_line(&mut line), Ok(1..)) {
            return self.died();
        }
        serde_json::from_str(&line).with_context(|| format!("`{PROGRAM}` is of another release than probe; {INSTALL}"))
    }

    pub fn write_matrix(&self, matrix: &Matrix) -> Result<()> {
        let matrix = matrix.as_standard_layout();
        let values = matrix.as_slice().expect("a standard layout");
        self.file.write_all_at(bytemuck::cast_slice(values), 0).context("cannot write a temporary file; check TMPDIR")
    }

    pub fn read_matrix(&self, shape: [usize; 2]) -> Result<Matrix> {
        let mut matrix = Matrix::zeros(shape);
        self.file.read_exact_at(bytemuck::cast_slice_mut(matrix.as_slice_mut().expect("a standard layout")), 0)?;
        Ok(matrix)
    }

    fn died<T>(&mut self) -> Result<T> {
        let status = self.child.wait()?;
        if let Some(limits) = crate::process::memory_limits() {
            bail!("the `{PROGRAM}` process that replays the model failed under {limits}; raise that limit on memory");
        }
        bail!(
            "the `{PROGRAM}` process that replays the model ended early ({status}). If memory ran out, lower \
             --weight-budget; otherwise check that `{PROGRAM} MODEL` runs, and if not, {INSTALL}"
        )
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
