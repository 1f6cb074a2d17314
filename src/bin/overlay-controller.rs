//! The controller's program.

fn main() -> std::process::ExitCode {
    overlay_daemon::main::<overlay_control_plane::Controller>()
}
