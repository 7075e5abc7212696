//! How the process takes memory, fails and exits.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Mutex;

/// What to say in place of the general advice if memory runs out now.
static OUT_OF_MEMORY: Mutex<Option<String>> = Mutex::new(None);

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

/// At exit, libtorch would take its thousands of operators out of its tables one by one, which is a third of a short run.
pub fn skip_teardown() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use libc::{c_int, c_void};
        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        extern "C" fn leave(status: c_int, _: *mut c_void) {
            // SAFETY: Rust has flushed stdout before any exit handler runs, and no file of ours is buffered by then.
            unsafe { libc::_exit(status) }
        }
        // SAFETY: the handler ignores its argument. Handlers run last to first, so it comes before libtorch's.
        unsafe { on_exit(leave, std::ptr::null_mut()) };
    }
}

/// `None` brings back the general advice.
pub fn say_if_out_of_memory(message: Option<String>) {
    _ = OUT_OF_MEMORY.lock().map(|mut held| *held = message);
}

fn out_of_memory() -> ! {
    let general =
        "error: out of memory; try --chunk 256, --no-slices, a smaller picture or a smaller --weight-budget\n";
    let special = OUT_OF_MEMORY.try_lock().ok();
    let message = special.as_ref().and_then(|special| special.as_deref()).unwrap_or(general);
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
