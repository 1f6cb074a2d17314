//! Who a client is: by its token, or as the host's owner names clients that bring none.

use std::{net::IpAddr, str::FromStr};

use anyhow::{Context as _, ensure};
use ipnet::IpNet;
use overlay_proto::{Cause, Refusal, Scope};

use crate::{access::Caller, context::Context, node::Flat};

/// `--anonymous http=NAME`
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Anonymous(pub Scope);

impl FromStr for Anonymous {
    type Err = Flat;

    fn from_str(text: &str) -> Result<Self, Flat> {
        let parse = || {
            let (onramp, name) =
                text.split_once('=').context("expected ONRAMP=NAME, such as http=panel.plant.example")?;
            ensure!(
                onramp.trim().eq_ignore_ascii_case("http"),
                "{onramp:?} is not an onramp with anonymous clients: http is"
            );
            Ok(Self(name.parse()?))
        };
        parse().map_err(Flat)
    }
}

pub struct Login {
    pub anonymous: Option<Scope>,
    /// Where tokens may come from without TLS, besides loopback.
    pub plaintext: Vec<IpNet>,
}

impl Login {
    /// `exposed_from` is the client's address if its connection has no TLS.
    pub fn caller(
        &self,
        token: Option<&str>,
        exposed_from: Option<IpAddr>,
        context: &Context,
    ) -> Result<Caller, Refusal> {
        if let (None, Some(name)) = (token, &self.anonymous) {
            return Caller::local(name.clone(), context);
        }
        // Also before asking for a token, which a browser would then send in the clear.
        if let Some(from) = exposed_from.map(|ip| ip.to_canonical())
            && !from.is_loopback()
            && !self.plaintext.iter().any(|network| network.contains(&from))
        {
            let why =
                format_args!("a token from {from} needs TLS: use --https, or name that network in --allow-plaintext");
            return Err(context.refuse(Cause::Denied, why));
        }
        let missing = || context.refuse(Cause::BadToken, "no token: send `Authorization: Bearer TOKEN`");
        Caller::bearing(token.ok_or_else(missing)?, context)
    }
}
