//! A real ssh server in a namespace, with throwaway keys.

use tempfile::TempDir;

use crate::harness::*;

pub struct Sshd {
    pub port: Port,
    _process: Process,
    folder: TempDir,
}

impl Sshd {
    pub fn on(port: Port) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().display();
        for key in ["host", "user"] {
            Program::new("ssh-keygen").words(format!("-q -t ed25519 -f {path}/{key} -N")).arg("").run().ok();
        }
        let host_key = std::fs::read_to_string(format!("{path}/host.pub")).unwrap();
        std::fs::write(format!("{path}/known_hosts"), format!("robot {host_key}")).unwrap();
        // sshd refuses to start without this folder, which its service unit would make.
        std::fs::create_dir_all("/run/sshd").unwrap();
        let server = Program::new("/usr/sbin/sshd").words(format!(
            "-D -e -f /dev/null -h {path}/host -oListenAddress={port} -oAuthorizedKeysFile={path}/user.pub \
             -oStrictModes=no -oPidFile=none -oPasswordAuthentication=no -oUsePAM=no"
        ));
        let process = server.start();
        process.await_log("Server listening");
        Self { port, _process: process, folder }
    }

    /// Logs in from the current host by way of this option, and asserts that a command's input and status cross.
    #[track_caller]
    pub fn assert_login(&self, option: &str) {
        let (input, path) = (noise(1, 4 << 20), self.folder.path().display());
        let client = Program::new("ssh").arg("-o").arg(option).words(format!(
            "-F none -i {path}/user -oIdentitiesOnly=yes -oIdentityAgent=none -oBatchMode=yes \
             -oUserKnownHostsFile={path}/known_hosts -oHostKeyAlias=robot root@127.0.0.1"
        ));
        let output = client.arg("sha256sum; exit 7").input(input.clone()).run();
        assert_eq!(output.status.code(), Some(7), "{}", output.stderr);
        assert_mentions(&String::from_utf8_lossy(&output.stdout), &[&checksum(&input)]);
    }
}
