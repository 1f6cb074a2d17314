//! Control streams of agents that have no IP route to a controller.
//!
//! They need no route or grant: each agent passes them the way that its own goes. The TLS inside is end to end.

use std::{sync::Arc, time::Duration};

use overlay_proto::{
    Cause, Refusal, WIRE_VERSION, check_version,
    wire::{Answer, FlowKind, Hop, Open},
};
use overlay_transport::{frame, grpc::ENROLMENT_PREFACE, tcp};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy_bidirectional},
    time::timeout,
};

use super::{
    Switch, end,
    header::{HOP_LIMIT, ending_at},
    onward::ask,
};
use crate::{
    context::Uplink,
    link::{Link, Stream, Traffic},
};

/// A child's stream waits this long for this agent's own, so that a tree reconnects in one sweep.
const UPLINK_WAIT: Duration = Duration::from_secs(2);
/// For a link to come up. It is longer than a flow gets, since no client is waiting.
const LINK_PATIENCE: Duration = Duration::from_secs(2);
/// For the rest of the way to the controller.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

impl Switch {
    /// Opens a byte stream to a controller through `link`. `trail` has the agents that passed it on to this one.
    pub async fn open_control(&self, link: &Arc<Link>, kind: FlowKind, trail: &[Hop]) -> Result<Stream, Refusal> {
        let failed =
            |why: &str| Cause::Unreachable.at(&self.context.name, format_args!("the link to {} {why}", link.name));
        let mut stream = link.open(Traffic::Control, LINK_PATIENCE).await.map_err(|why| failed(&why))?;
        let trail = ending_at(trail, &self.context.name);
        let open = Open { version: WIRE_VERSION, kind: kind as i32, trail, ..Open::default() };
        let answer = timeout(CONNECT_TIMEOUT, ask(&mut stream, &open)).await.ok().and_then(Result::ok);
        answer.ok_or_else(|| failed("does not answer"))?.refusal.map_or(Ok(stream), Err)
    }

    pub(super) async fn relay_to_controller(&self, open: Open, mut stream: Stream) {
        _ = stream.send.set_priority(1);
        if let Err(refusal) = self.relay(open, &mut stream).await {
            end::<()>(stream, &Answer { refusal: Some(refusal), ..Answer::default() }).await;
        }
    }

    async fn relay(&self, open: Open, stream: &mut Stream) -> Result<(), Refusal> {
        let me = &self.context.name;
        check_version("the stream's header", open.version, WIRE_VERSION)
            .map_err(|error| Cause::BadRequest.at(me, error))?;
        let kind = if stream.link.is_some() { open.kind() } else { FlowKind::Enrolment };
        let mut uplink = self.context.uplink.clone();
        _ = timeout(UPLINK_WAIT, uplink.wait_for(Uplink::is_connected)).await;
        let no_controller = || Cause::Unreachable.at(me, "this agent has no way to a controller now");
        let way = uplink.borrow().clone();
        match way.clone() {
            Uplink::Direct(controller) => {
                let connected = timeout(CONNECT_TIMEOUT, tcp::connect(&[controller])).await;
                let mut controller = connected.ok().and_then(Result::ok).ok_or_else(no_controller)?;
                if kind == FlowKind::Enrolment {
                    controller.write_u8(ENROLMENT_PREFACE).await.map_err(|_| no_controller())?;
                }
                // The child cannot see that another controller leads now, if the old one hangs.
                let moved = uplink.wait_for(|now| matches!(now, Uplink::Direct(_)) && *now != way);
                tokio::select! {
                    () = carry(stream, controller) => {}
                    _ = moved => {}
                }
            }
            Uplink::Through(next)
                if open.trail.len() < HOP_LIMIT && open.trail.iter().all(|hop| hop.agent != next.as_str()) =>
            {
                let link = self.links.get(next.as_str()).ok_or_else(no_controller)?;
                carry(stream, self.open_control(&link, kind, &open.trail).await?).await;
            }
            _ => return Err(no_controller()),
        }
        Ok(())
    }
}

async fn carry(stream: &mut Stream, mut onward: impl AsyncRead + AsyncWrite + Unpin) {
    if frame::write(stream, &Answer::default()).await.is_ok() {
        _ = copy_bidirectional(stream, &mut onward).await;
    }
}
