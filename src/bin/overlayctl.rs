//! The command line.

fn main() -> std::process::ExitCode {
    overlay_ctl::main()
}
