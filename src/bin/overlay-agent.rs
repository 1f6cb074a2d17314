fn main() -> std::process::ExitCode {
    overlay_daemon::main::<overlay_agent::Agent>()
}
