//! Tells the linker where libtorch lives, so that `probe` starts with no environment variable set, and notes the commit.

use std::env;
use std::process::Command;

fn main() {
    let lib = env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys reports the folder of libtorch");
    println!("cargo:rustc-link-arg=-Wl,-rpath,{lib}");
    // libtorch brings in its CUDA library where it has one. That registers itself as it loads and no symbol of either
    // is named, so the linker would drop both.
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo:rustc-link-arg=-Wl,--push-state,--no-as-needed,-ltorch,--pop-state");
    }

    println!("cargo:rerun-if-changed=build.rs");
    if let Some((commit, log)) = git(&["--short", "HEAD"]).zip(git(&["--git-path", "logs/HEAD"])) {
        println!("cargo:rustc-env=LAYERBISECT_COMMIT={commit}");
        println!("cargo:rerun-if-changed={log}");
    }
}

fn git(question: &[&str]) -> Option<String> {
    let output = Command::new("git").arg("rev-parse").args(question).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
