//! The controller's process, and the operator's calls to it.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use overlay_proto::wire::{
    Answer, ChangeReply, ChangeRequest, NetworkStatus, StatusRequest, TraceRequest, admin_client::AdminClient,
    change_request::Change,
};
use overlay_transport::{Profile, grpc, tcp};
use tokio::{
    process::{Child, Command},
    time::sleep,
};
use tonic::transport::Channel;

/// Short beside what is measured, and long enough that asking costs the controller little.
pub const POLL: Duration = Duration::from_millis(50);
/// An agent that takes longer over one change fails the benchmark.
const CALL_MS: u64 = 60_000;

pub struct Controller {
    program: PathBuf,
    folder: PathBuf,
    process: Child,
    admin: AdminClient<Channel>,
}

impl Controller {
    pub async fn start(program: &Path, folder: &Path, listen: &str) -> anyhow::Result<Self> {
        let log = folder.join("controller.log");
        let mut command = Command::new(program);
        command.arg("--data").arg(folder.join("controller")).args(["--init", "--listen", listen]);
        command.stdout(Stdio::null()).stderr(File::create(&log)?).kill_on_drop(true);
        let mut process = command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
        loop {
            if let Ok(admin) = connect(folder).await {
                return Ok(Self { program: program.into(), folder: folder.into(), process, admin });
            }
            if let Some(status) = process.try_wait()? {
                bail!("the controller ended with {status}: {}", fs::read_to_string(log)?);
            }
            sleep(POLL).await;
        }
    }

    /// Sends SIGKILL, and starts it again on the same port.
    pub async fn crash(mut self) -> anyhow::Result<Self> {
        let listen = profile(&self.folder)?.controllers.first().context("the profile has no controller")?.to_string();
        self.process.kill().await?;
        Self::start(&self.program, &self.folder, &listen).await
    }

    /// The most that this process has had resident.
    pub fn peak_mib(&self) -> anyhow::Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id().context("it has ended")?))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        Ok(peak.context("the kernel reports no VmHWM")?.trim().parse::<u64>()?.div_ceil(1024))
    }

    /// Returns once every connected agent that the change affects has it on disk.
    pub async fn change(&self, change: Change) -> anyhow::Result<ChangeReply> {
        let request = ChangeRequest { timeout_ms: CALL_MS, change: Some(change), ..ChangeRequest::default() };
        let reply = self.admin.clone().change(request).await?.into_inner();
        ensure!(reply.late.is_empty(), "{} agents did not apply a change in time", reply.late.len());
        Ok(reply)
    }

    pub async fn status(&self) -> anyhow::Result<NetworkStatus> {
        Ok(self.admin.clone().status(StatusRequest::default()).await?.into_inner())
    }

    pub async fn trace(&self, from: &str, address: String) -> anyhow::Result<Answer> {
        let request = TraceRequest { from: from.into(), address, timeout_ms: CALL_MS };
        Ok(self.admin.clone().trace(request).await?.into_inner())
    }
}

fn profile(folder: &Path) -> anyhow::Result<Profile> {
    Profile::load(&folder.join("controller/admin.toml"))
}

async fn connect(folder: &Path) -> anyhow::Result<AdminClient<Channel>> {
    let profile = profile(folder)?;
    let (identity, stream) = (profile.identity()?, tcp::connect(&profile.controllers).await?);
    let mut admin = AdminClient::new(grpc::channel(stream, identity.network(), Some(&identity)).await?);
    admin.status(StatusRequest::default()).await?;
    Ok(admin)
}
