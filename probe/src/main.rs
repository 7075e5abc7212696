fn main() -> std::process::ExitCode {
    layerbisect_probe::main()
}
