//! Settings that hold for the whole process.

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
            eprintln!("error: out of memory; try --chunk 256, --no-slices or a smaller --weight-budget");
        } else {
            eprintln!("error: the run failed, which is a bug in probe unless the checkpoint is damaged: {reason}");
        }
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
