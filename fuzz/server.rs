//! Fuzzes the reader of a server's answers.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| layerbisect_server::fuzz(bytes));
