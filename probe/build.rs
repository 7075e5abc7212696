//! Tells the linker where libtorch lives, so that `probe` starts with no environment variable set.

use std::env;

fn main() {
    let lib = env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys reports the folder of libtorch");
    println!("cargo:rustc-link-arg=-Wl,-rpath,{lib}");
}
