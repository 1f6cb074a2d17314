//! The controller as a daemon: its flags, and the tasks that it starts and stops.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::{Context, ensure};
use overlay_daemon::{Common, Daemon, Status};
use overlay_proto::Endpoint;
use overlay_transport::{tcp, tls};
use tokio::task::JoinSet;

use crate::{
    api,
    authority::Authority,
    folder::Folder,
    metrics::{Census, Metrics},
    network::Network,
    origin::Origin,
    raft::{Member, Replica, Roster},
};

const EXAMPLES: &str = "\
Examples:
  # Found a network, or carry on with the one in ctl/. overlayctl uses ctl/admin.toml.
  overlay-controller --data ctl --listen 127.0.0.1:7400 --init

  # Serve other hosts, which know this one by name.
  overlay-controller --data /var/lib/overlay --listen 0.0.0.0:7400 --advertise ctl.example:7400

  # Add a member to the cluster.
  overlay-controller --data ctl2 --listen 127.0.0.1:7410 --join \"$(overlayctl cluster invite)\"";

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
    #[command(flatten)]
    pub origin: Origin,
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
    /// Its lock is held until the store has stopped.
    _folder: Arc<Folder>,
}

fn advertised(bound: SocketAddr, advertise: &[Endpoint]) -> anyhow::Result<Member> {
    let endpoints = tcp::advertised(bound, advertise).context("cannot list this host's addresses")?;
    let texts: Vec<_> = endpoints.iter().map(Endpoint::to_string).collect();
    Member::parse(&texts).map_err(|status| anyhow::anyhow!("{}", status.message()))
}

/// Tells the operator's profile and the agents where the members are.
async fn publish(folder: &Arc<Folder>, network: &Arc<Network>, endpoints: Vec<Endpoint>) -> anyhow::Result<()> {
    network.reflector.set_controllers(&endpoints);
    let (folder, network) = (folder.clone(), network.clone());
    tokio::task::spawn_blocking(move || folder.publish(&network.authority, &endpoints)).await?
}

/// Follows the roster with the profile and with readiness. It never returns.
async fn follow(folder: Arc<Folder>, network: Arc<Network>, status: Status, mut roster: Roster) -> anyhow::Error {
    loop {
        status.set_readiness(match roster.leader {
            None => Err(roster.refusal().to_string()),
            Some(_) if !roster.voters.contains(&network.replica.id()) => Err("catching up with the leader".into()),
            Some(_) => Ok(()),
        });
        let now = network.replica.until(|now| *now != roster).await;
        if now.members != roster.members
            && let Err(error) = publish(&folder, &network, now.endpoints()).await
        {
            tracing::error!("{error:#}");
        }
        roster = now;
    }
}

impl Controller {
    pub fn listen_addr(&self) -> SocketAddr {
        self.bound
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
        let bound = listener.local_addr()?;
        let me = advertised(bound, &options.advertise)?;
        let (store, seat) = options.origin.open(&folder, &me).await?;
        let replica = Replica::start(store, &seat, me).await;
        let replica = replica.with_context(|| format!("cannot use the store in {}", folder.store().display()))?;
        let tls = Arc::new(tls::server(replica.identity(), tls::alpn::GRPC)?).into();
        let network = Arc::new(Network::new(replica, Authority::load(&seat.root)?, Metrics::register(&status)));
        Census::register(&status, &network);
        let roster = network.replica.roster().borrow().clone();
        publish(&folder, &network, roster.endpoints()).await?;

        let mut this = Self { options, bound, network, tasks: JoinSet::new(), _folder: folder.clone() };
        this.spawn(async |network| network.reflector.run(&network.replica, &network.metrics.route_time).await);
        this.spawn(async |network| network.purge_on_time().await);
        this.spawn(Network::follow_srv);
        this.spawn(|network| api::serve(listener, tls, network));
        this.spawn(async |network| network.replica.run().await);
        this.spawn(|network| follow(folder, network, status, roster));
        tracing::info!(listen = %this.bound, network = %this.network.authority.network(), "the controller is ready");
        Ok(this)
    }

    async fn reload(&mut self, options: Options) -> anyhow::Result<()> {
        ensure!(options.data == self.options.data, "a change of `data` needs a restart");
        ensure!(options.listen == self.options.listen, "a change of `listen` needs a restart");
        self.network.replica.advertise(advertised(self.bound, &options.advertise)?);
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
        self.network.replica.hand_over().await;
        self.tasks.shutdown().await;
        self.network.replica.stop().await;
    }
}
