//! How the process takes memory, fails and exits.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

/// What to say in place of the general advice if memory runs out now.
static OUT_OF_MEMORY: Mutex<Option<String>> = Mutex::new(None);

/// What to say if the process fails under a limit on its memory. It is made beforehand, when memory is still to be had.
static UNDER_LIMIT: OnceLock<String> = OnceLock::new();
static HAS_EXIT_CODE: AtomicBool = AtomicBool::new(false);

/// The limits on memory that are set, as a shell states them.
pub fn memory_limits() -> Option<String> {
    let stated = [("-v", libc::RLIMIT_AS), ("-d", libc::RLIMIT_DATA)].into_iter().filter_map(|(flag, kind)| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: the call only fills `limit` in.
        unsafe { libc::getrlimit(kind, &mut limit) };
        (limit.rlim_cur != libc::RLIM_INFINITY).then(|| format!("`ulimit {flag} {}`", limit.rlim_cur >> 10))
    });
    stated.reduce(|first, second| format!("{first} and {second}"))
}

/// Under a limit, libraries that get no memory or no thread abort, or exit with the code of a divergence.
pub fn report_crashes_under_a_limit() {
    extern "C" fn aborted(_: libc::c_int) {
        out_of_memory()
    }
    let Some(limits) = memory_limits() else { return };
    _ = UNDER_LIMIT.set(format!("error: out of memory under {limits}; raise that limit, or lower --weight-budget\n"));
    // SAFETY: the handler only writes a message that is already made, and exits.
    unsafe { libc::signal(libc::SIGABRT, aborted as *const () as libc::sighandler_t) };
}

/// Any exit before this is a library's.
pub fn expect_exit() {
    HAS_EXIT_CODE.store(true, Ordering::Relaxed);
}

/// libtorch reports what it cannot do, such as a failed allocation, by a panic. Users get an error and exit code 2.
pub fn report_panics_as_errors() {
    let default = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let message = panic.payload_as_str().unwrap_or_default();
        let reason = message.split("\\n").next().unwrap_or_default();
        // A thread's stack is memory too.
        let signs = ["allocate memory", "out of memory", "bad_alloc", "ThreadPoolBuildError", "failed to spawn thread"];
        if signs.iter().any(|sign| reason.contains(sign)) {
            out_of_memory();
        }
        if std::env::var_os("RUST_BACKTRACE").is_some() {
            default(panic);
        }
        crate::progress::say(format!(
            "error: the run failed, which is a bug in probe unless the checkpoint is damaged: {reason}"
        ));
        expect_exit();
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
            if status == 1 && UNDER_LIMIT.get().is_some() && !HAS_EXIT_CODE.load(Ordering::Relaxed) {
                out_of_memory();
            }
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
    let general = UNDER_LIMIT.get().map_or(general, String::as_str);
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
