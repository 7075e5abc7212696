//! Settings and limits that hold for the whole process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, bail, ensure};

const MAX_CPU_SECONDS: f64 = 5.0;
const MAX_GROWTH_MB: i64 = 512;

/// libtorch reports what it cannot do, such as a failed allocation, by a panic. Users get an error and exit code 2.
pub fn report_panics_as_errors() {
    let default = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if std::env::var_os("RUST_BACKTRACE").is_some() {
            default(panic);
        }
        let message = panic.payload_as_str().unwrap_or_default();
        let reason = message.split("\\n").next().unwrap_or_default();
        if reason.contains("allocate memory") || reason.contains("out of memory") {
            out_of_memory();
        }
        crate::progress::say(format!(
            "error: the run failed, which is a bug in probe unless the checkpoint is damaged: {reason}"
        ));
        std::process::exit(2);
    }));
}

/// glibc hands every large block back to the kernel, so each layer's tensors would fault all their pages in again.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` only sets the allocator's parameters, and no other thread has started yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, libc::c_int::MAX);
    }
}

fn out_of_memory() -> ! {
    let message =
        "error: out of memory; try --chunk 256, --no-slices, a smaller picture or a smaller --weight-budget\n";
    // SAFETY: `message` is valid for its length. Neither call allocates, or runs any handler that might.
    unsafe {
        libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
        libc::_exit(2)
    }
}

/// The system's allocator, but a refusal is an error with exit code 2 where Rust would abort.
struct Reporting;

#[global_allocator]
static ALLOCATOR: Reporting = Reporting;

fn granted(block: *mut u8) -> *mut u8 {
    if block.is_null() { out_of_memory() } else { block }
}

// SAFETY: each method hands its arguments, and so its caller's promises, on to `System`.
#[allow(unsafe_op_in_unsafe_fn)]
unsafe impl GlobalAlloc for Reporting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        granted(System.alloc(layout))
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        granted(System.alloc_zeroed(layout))
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        granted(System.realloc(block, layout, size))
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        System.dealloc(block, layout)
    }
}

/// Gives up on `work` if it takes too much time or memory. It cannot be stopped, so that error must end the process.
pub fn within_limits<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let ((sender, receiver), (start_seconds, start_mb)) = (mpsc::channel(), usage());
    std::thread::Builder::new().stack_size(16 << 20).spawn(move || sender.send(work()).ok())?;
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
