//! The controller as a daemon: its flags, and the tasks that it starts and stops.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::{Context, ensure};
use overlay_daemon::{Common, Daemon, Status};
use overlay_proto::Endpoint;
use overlay_transport::{Role, tcp, tls};
use tokio::task::JoinSet;

use crate::{
    api,
    authority::Authority,
    distribution::Reflector,
    folder::Folder,
    metrics::{Census, Metrics},
    network::Network,
};

const EXAMPLES: &str = "\
Examples:
  # Found a network, or carry on with the one in ctl/. overlayctl uses ctl/admin.toml.
  overlay-controller --data ctl --listen 127.0.0.1:7400 --init

  # Serve other hosts, which know this one by name.
  overlay-controller --data /var/lib/overlay --listen 0.0.0.0:7400 --advertise ctl.example:7400";

/// Keeps an Overlay network's agents, links and grants, and gives each agent its routes
#[derive(Debug, Clone, clap::Parser)]
#[command(name = "overlay-controller", version, after_help = EXAMPLES)]
pub struct Options {
    /// The folder that holds the network, with its CA's key
    #[arg(long, value_name = "DIR")]
    pub data: PathBuf,
    /// Serve agents and overlayctl on this TCP address
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7400")]
    pub listen: SocketAddr,
    /// Where others reach this controller, if not at --listen. May be repeated
    #[arg(long, value_name = "HOST:PORT")]
    pub advertise: Vec<Endpoint>,
    /// Found a network if the folder has none, and write DIR/admin.toml
    #[arg(long)]
    pub init: bool,
    #[command(flatten)]
    pub common: Common,
}

impl AsRef<Common> for Options {
    fn as_ref(&self) -> &Common {
        &self.common
    }
}

pub struct Controller {
    options: Options,
    bound: SocketAddr,
    network: Arc<Network>,
    /// Each ends only on a fault.
    tasks: JoinSet<anyhow::Error>,
    folder: Arc<Folder>,
}

impl Controller {
    pub fn listen_addr(&self) -> SocketAddr {
        self.bound
    }

    /// Tells the operator's profile and the agents where this controller is.
    async fn advertise(&self, advertise: &[Endpoint]) -> anyhow::Result<()> {
        let endpoints = tcp::advertised(self.bound, advertise).context("cannot list this host's addresses")?;
        let (folder, network) = (self.folder.clone(), self.network.clone());
        tokio::task::spawn_blocking(move || {
            folder.publish(&network.authority, &endpoints)?;
            network.reflector.set_controllers(&endpoints);
            Ok(())
        })
        .await?
    }

    fn spawn<F: Future<Output = anyhow::Error> + Send + 'static>(&mut self, task: impl FnOnce(Arc<Network>) -> F) {
        self.tasks.spawn(task(self.network.clone()));
    }
}

impl Daemon for Controller {
    type Options = Options;

    async fn start(options: Options, status: Status) -> anyhow::Result<Self> {
        let folder = Arc::new(Folder::open(&options.data)?);
        let listener = tcp::listen(options.listen).context("--listen")?;
        let replica = folder.replica(options.init).await?;
        let root = replica.read().await?.root;
        let root = root.with_context(|| format!("the store in {} has lost its network", options.data.display()))?;
        let authority = Authority::load(&root)?;
        let tls = Arc::new(tls::server(&authority.identity(Role::Controller, "controller")?, tls::alpn::GRPC)?).into();
        let metrics = Metrics::register(&status);
        let network =
            Arc::new(Network { replica, authority, reflector: Reflector::default(), metrics, srv: Default::default() });
        Census::register(&status, &network);

        let mut this = Self { options, bound: listener.local_addr()?, network, tasks: JoinSet::new(), folder };
        this.advertise(&this.options.advertise).await?;
        this.spawn(async |network| network.reflector.run(&network.replica, &network.metrics.route_time).await);
        this.spawn(async |network| network.purge_on_time().await);
        this.spawn(Network::follow_srv);
        this.spawn(|network| api::serve(listener, tls, network));
        let report = move |has_leader: bool| status.set_readiness(has_leader.then_some(()).ok_or("no leader".into()));
        report(true);
        this.spawn(async move |network| network.replica.monitor(report).await);
        tracing::info!(listen = %this.bound, network = %this.network.authority.network(), "the controller is ready");
        Ok(this)
    }

    async fn reload(&mut self, options: Options) -> anyhow::Result<()> {
        ensure!(options.data == self.options.data, "a change of `data` needs a restart");
        ensure!(options.listen == self.options.listen, "a change of `listen` needs a restart");
        self.advertise(&options.advertise).await?;
        self.options = options;
        Ok(())
    }

    async fn failed(&mut self) -> anyhow::Error {
        match self.tasks.join_next().await {
            Some(ended) => ended.unwrap_or_else(anyhow::Error::new),
            None => std::future::pending().await,
        }
    }

    async fn stop(mut self) {
        self.tasks.shutdown().await;
        self.network.replica.stop().await;
    }
}
