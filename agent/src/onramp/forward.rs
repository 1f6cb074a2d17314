//! `--forward ADDR=ADDRESS`: a TCP port whose connections go to one service, in the agent's own name.

use std::{net::SocketAddr, str::FromStr};

use anyhow::Context;
use overlay_proto::Address;

use super::Onramps;
use crate::{access::Caller, flow, node::Flat, socket::Socket};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Forward {
    pub listen: SocketAddr,
    pub address: Address,
}

impl FromStr for Forward {
    type Err = Flat;

    fn from_str(text: &str) -> Result<Self, Flat> {
        let parse = || {
            let shape = "expected ADDR=ADDRESS, such as '127.0.0.1:2222=(robot.example)/ssh'";
            let (listen, address) = text.split_once('=').context(shape)?;
            let listen = listen.trim().parse().with_context(|| format!("{listen:?} is not an IP address and port"))?;
            Ok(Self { listen, address: address.parse().context("bad address")? })
        };
        parse().map_err(Flat)
    }
}

/// TCP has no way to give a reason, so the client gets a reset and the log has the refusal.
pub(super) async fn serve(onramps: &Onramps, socket: Socket, address: &Address) {
    match onramps.connect(Caller::named(onramps.context.name.clone()), address).await {
        Ok(flow) => _ = flow::join(flow, socket).await,
        Err(refusal) => tracing::warn!(%address, %refusal, "a forwarded connection was refused"),
    }
}
