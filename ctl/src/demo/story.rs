//! The tour. Each chapter acts on the network, checks what it does, and says only that.

use std::{net::SocketAddr, path::Path, time::Duration};

use anyhow::{Context, bail, ensure};
use clap::Parser;
use hyper::StatusCode;
use overlay_proto::wire::{CreateToken, Invite, LinkState, change_request::Change};
use tokio::time::{Instant, sleep, timeout};

use super::{
    narrator::{action, comment, heading, say, seen, suggestion, title},
    network::{LOOPBACK, Network},
    robot::{self, Robot},
};
use crate::{command::Command, output};

const CLOUD: &str = "cloud.example";
const VENDOR: &str = "vendor.example";
const PLANT: &str = "plant.example";
const LINE: &str = "line1.plant.example";
const CELL: &str = "cell1.line1.plant.example";
const ROBOT: &str = "robot.plant.example";
const DESK: &str = "desk.vendor.example";

/// Short beside the second for which the lazy link stays up.
const POLL: Duration = Duration::from_millis(20);
/// Invitations are used at once.
const INVITATION_MS: u64 = 60_000;

/// The vendor's ways into the network, and the robot that they lead to.
pub struct Desk {
    http: SocketAddr,
    forward: SocketAddr,
    native: SocketAddr,
    token: String,
    _robot: Robot,
}

pub async fn tell(network: &mut Network) -> anyhow::Result<Desk> {
    title("A robot sits three networks deep in a plant. Its vendor's desk reaches it by name.")?;
    let desk = build(network).await?;
    let (page, through_cloud) = (format!("/({ROBOT})/api/status"), [VENDOR, CLOUD, PLANT, LINE, CELL]);

    heading("2. A request crosses them all by name").await?;
    say(format_args!("The vendor's agent forwards a port to ({ROBOT})/web, once a grant allows it."))?;
    overlayctl(network, &format!("grant add {VENDOR} '({ROBOT})/web' --allow connect")).await?;
    fetch(network, desk.forward, "/status", None, StatusCode::OK).await?;
    trace(network, &through_cloud).await?;

    heading("3. A link is only a declaration until traffic needs it").await?;
    overlayctl(network, &format!("link add {PLANT} {VENDOR} --cost 5 --idle 1s")).await?;
    trace(network, &through_cloud).await?;
    await_shortcut(network, LinkState::Idle).await?;
    seen("the way through the cloud is still cheaper, so the new link is idle: it has no connection")?;

    heading("4. A lower cost moves the path, and the first request wakes the link").await?;
    overlayctl(network, &format!("link set {PLANT} {VENDOR} --cost 1")).await?;
    say(format_args!("This one enters at the HTTP onramp, with a token that names {DESK}."))?;
    fetch(network, desk.http, &page, Some(&desk.token), StatusCode::FORBIDDEN).await?;
    overlayctl(network, &format!("grant add {DESK} '({ROBOT})/api/#' --allow connect")).await?;
    fetch(network, desk.http, &page, Some(&desk.token), StatusCode::OK).await?;
    let last_request = Instant::now();
    await_shortcut(network, LinkState::Up).await?;
    seen(format_args!("the link is up: {PLANT} dialled out, so the plant needs no port open to the vendor"))?;
    trace(network, &[VENDOR, PLANT, LINE, CELL]).await?;

    heading("5. Left alone, the link closes").await?;
    say("The onramp keeps its flow for a moment in case another request comes. Then the idle time runs.")?;
    await_shortcut(network, LinkState::Idle).await?;
    seen(format_args!("{:.1} s after the request, the link is idle again", last_request.elapsed().as_secs_f64()))?;
    Ok(desk)
}

async fn build(network: &mut Network) -> anyhow::Result<Desk> {
    heading("1. Each agent enrols through its neighbour, and only ever dials outward").await?;
    let invite = |name: &str, via: &str| Invite {
        name: name.into(),
        via: via.into(),
        lifetime_ms: INVITATION_MS,
        ..Invite::default()
    };
    let branch = |tree: &str, name: &str, role: &str| seen(format_args!("{:44}{role}", format!("{tree}{name}")));

    let controller = network.found().await?.listen_addr();
    branch("", "controller", &format!("listens on {controller}, and carries no traffic"))?;
    network.enrol(invite(CLOUD, ""), &[]).await?;
    branch("└─ ", CLOUD, "the only agent that dials the controller")?;

    let forward = format!("{LOOPBACK}=({ROBOT})/web");
    let vendor = network.enrol(invite(VENDOR, CLOUD), &["--http", LOOPBACK, "--forward", &forward]).await?;
    let http = *vendor.http_addrs().first().context("the HTTP onramp is not listening")?;
    let forward = *vendor.forward_addrs().first().context("the forwarded port is not listening")?;
    let native = vendor.listen_addr().context("the agent is not listening")?;
    branch("   ├─ ", VENDOR, &format!("the desk's HTTP onramp, on {http}"))?;

    network.enrol(invite(PLANT, CLOUD), &[]).await?;
    branch("   └─ ", PLANT, "the plant's gateway")?;
    network.enrol(invite(LINE, PLANT), &[]).await?;
    branch("      └─ ", LINE, "a production line inside it")?;

    let robot = Robot::start()?;
    let api = format!("--expose=({ROBOT})/api=http://{}", robot.address);
    let web = format!("--expose=({ROBOT})/web=tcp://{}", robot.address);
    network.enrol(Invite { owns: vec![ROBOT.into()], ..invite(CELL, LINE) }, &[&api, &web]).await?;
    branch("         └─ ", CELL, &format!("a cell inside that, serving ({ROBOT})"))?;

    let token = network.change(Change::CreateToken(CreateToken { name: DESK.into(), ..Default::default() })).await?;
    Ok(Desk { http, forward, native, token: token.secret, _robot: robot })
}

/// Shows a command that changes the network, and runs that very text.
async fn overlayctl(network: &Network, line: &str) -> anyhow::Result<()> {
    #[derive(Parser)]
    struct Line {
        #[command(subcommand)]
        command: Command,
    }

    let line = format!("overlayctl {line}");
    action(&line)?;
    let command = Line::try_parse_from(shlex::split(&line).context("a quote is not closed")?)?.command;
    let made = command.execute(&network.global).await?.context("the command changes nothing")?;
    made.ensure_applied()
}

async fn fetch(
    network: &Network,
    server: SocketAddr,
    path: &str,
    token: Option<&str>,
    expected: StatusCode,
) -> anyhow::Result<()> {
    action(curl(server, path, token.map(|_| "$OVERLAY_TOKEN")))?;
    let started = Instant::now();
    let answer = timeout(network.global.timeout, robot::get(server, path, token)).await;
    let (status, body) = answer.context("the request got no answer")?.context("the request failed")?;
    ensure!(status == expected, "the request got {status}, not {expected}: {body}");
    seen(format_args!("{status} in {}: {body}", output::rtt(started.elapsed().as_micros() as u64)))
}

fn curl(server: SocketAddr, path: &str, token: Option<&str>) -> String {
    let header = token.map(|token| format!("-H \"Authorization: Bearer {token}\" ")).unwrap_or_default();
    format!("curl {header}'http://{server}{path}'")
}

async fn trace(network: &Network, expected: &[&str]) -> anyhow::Result<()> {
    let address = format!("({ROBOT})");
    action(format_args!("overlayctl trace '{address}' --from {VENDOR}"))?;
    let answer = network.admin().await?.trace(&VENDOR.parse()?, &address.parse()?).await?;
    if let Some(refusal) = answer.refusal {
        bail!("the trace failed: {refusal}");
    }
    let agents: Vec<_> = answer.trail.iter().map(|hop| hop.agent.as_str()).collect();
    let path = agents.join(" → ");
    ensure!(agents == expected, "the path is {path}, not {}", expected.join(" → "));
    seen(format_args!("{path}, cost {}", answer.trail.iter().map(|hop| u64::from(hop.cost)).sum::<u64>()))
}

/// Waits until the controller reports the link from the plant to the vendor in this state.
async fn await_shortcut(network: &Network, state: LinkState) -> anyhow::Result<()> {
    let deadline = Instant::now() + network.global.timeout;
    loop {
        let links = network.admin().await?.links(None).await?;
        let link = links.iter().find(|link| link.from == PLANT && link.to == VENDOR).context("the link is gone")?;
        if link.state() == state {
            return Ok(());
        }
        let [found, wanted] = [link.state(), state].map(|state| output::label(state.as_str_name()));
        ensure!(Instant::now() < deadline, "the link from {PLANT} to {VENDOR} is {found}, not {wanted}");
        sleep(POLL).await;
    }
}

fn quoted(path: &Path) -> anyhow::Result<String> {
    let text = path.to_str().with_context(|| format!("the path {} is not UTF-8", path.display()))?;
    Ok(shlex::try_quote(text)?.into())
}

pub async fn suggest(network: &Network, desk: &Desk) -> anyhow::Result<()> {
    let ctl = quoted(&std::env::current_exe().context("cannot find this program's path")?)?;
    heading("Your turn. Paste these into another terminal:").await?;
    suggestion(format_args!("export OVERLAY_PROFILE={}", quoted(&network.profile())?))?;
    suggestion(format_args!("export OVERLAY_TOKEN={}", desk.token))?;
    comment("Reach the robot: at the HTTP onramp, through the forwarded port, and as raw TCP")?;
    suggestion(curl(desk.http, &format!("/({ROBOT})/api/status"), Some("$OVERLAY_TOKEN")))?;
    suggestion(curl(desk.forward, "/status", None))?;
    let request = r"printf 'GET /status HTTP/1.0\r\n\r\n'";
    suggestion(format_args!("{ctl} grant add {DESK} '({ROBOT})/web' --allow connect"))?;
    suggestion(format_args!("{request} | {ctl} connect '({ROBOT})/web' --onramp {}", desk.native))?;
    comment("Look around")?;
    for line in ["agent list", "link list", "grant list", &format!("route list --on {VENDOR}")] {
        suggestion(format_args!("{ctl} {line}"))?;
    }
    comment("Send the traffic back through the cloud")?;
    suggestion(format_args!("{ctl} link set {PLANT} {VENDOR} --cost 10"))?;
    suggestion(format_args!("{ctl} trace '({ROBOT})' --from {VENDOR}"))?;
    heading("Ctrl-C stops the network and removes its files.").await
}
