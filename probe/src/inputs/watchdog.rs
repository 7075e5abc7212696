//! Bounds the time and memory of a stranger's program, such as a chat template.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};

use crate::process::say_if_out_of_memory;

const MAX_CPU_SECONDS: f64 = 5.0;
const MAX_GROWTH_MB: i64 = 512;

/// Gives up on `work` if it takes too much time or memory. It cannot be stopped, and runs until the process ends.
/// `describe` makes the whole message out of a problem.
pub fn within_limits<T: Send + 'static>(
    describe: impl Fn(&str) -> String,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let too_much = format!("error: {}\n", describe(&format!("it takes more than {MAX_GROWTH_MB} MB")));
    let work = move || {
        say_if_out_of_memory(Some(too_much));
        work()
    };
    let result = watch(work).map_err(|problem| anyhow!(describe(&problem.to_string())));
    say_if_out_of_memory(None);
    result
}

fn watch<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let ((sender, receiver), (start_seconds, start_mb)) = (mpsc::channel(), usage());
    // A failure is a panic, and so is reported as a lack of memory, not as the fault of `work`.
    let thread = std::thread::Builder::new().stack_size(16 << 20);
    thread.spawn(move || sender.send(work()).ok()).expect("failed to spawn thread");
    loop {
        match receiver.recv_timeout(Duration::from_millis(10)) {
            Ok(result) => return result,
            Err(RecvTimeoutError::Disconnected) => bail!("it gave no result"),
            Err(RecvTimeoutError::Timeout) => {
                let (seconds, mb) = usage();
                ensure!(seconds - start_seconds < MAX_CPU_SECONDS, "it still runs after {MAX_CPU_SECONDS} seconds");
                ensure!(mb - start_mb < MAX_GROWTH_MB, "it takes more than {MAX_GROWTH_MB} MB");
            }
        }
    }
}

/// The seconds of CPU so far, which a busy machine doesn't inflate, and the peak memory in megabytes.
fn usage() -> (f64, i64) {
    // SAFETY: `rusage` is plain numbers, for which zeros are valid, and the call only fills it in.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    let seconds = [usage.ru_utime, usage.ru_stime].map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6);
    (seconds[0] + seconds[1], usage.ru_maxrss >> if cfg!(target_os = "macos") { 20 } else { 10 })
}
