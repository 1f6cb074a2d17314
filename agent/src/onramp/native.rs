//! Overlay's own clients, inside TLS on the agent's `--listen` port.

use std::io;

use overlay_proto::{
    Cause, Refusal, WIRE_VERSION, check_version,
    wire::{Answer, ClientHello},
};
use overlay_transport::frame;
use tokio::{io::AsyncWriteExt, time::timeout};

use super::{GREETING_TIMEOUT, Onramps};
use crate::{
    access::Caller,
    flow::{self, Flow},
    socket::Socket,
};

pub(super) async fn serve(onramps: &Onramps, socket: Socket) -> io::Result<()> {
    let greeting = async {
        let mut stream = onramps.native.accept(socket).await?;
        frame::read(&mut stream).await.map(|hello| (stream, hello))
    };
    let (mut stream, hello) = timeout(GREETING_TIMEOUT, greeting).await??;
    match open(onramps, hello).await {
        Ok(flow) => {
            frame::write(&mut stream, &Answer::default()).await?;
            flow::join(flow, stream).await
        }
        Err(refusal) => {
            frame::write(&mut stream, &Answer { refusal: Some(refusal), ..Answer::default() }).await?;
            stream.shutdown().await
        }
    }
}

async fn open(onramps: &Onramps, hello: ClientHello) -> Result<Flow, Refusal> {
    let context = &onramps.context;
    check_version("the client's hello", hello.version, WIRE_VERSION)
        .map_err(|e| context.refuse(Cause::BadRequest, e))?;
    let caller = Caller::bearing(&hello.token, context)?;
    let address = hello.connect.parse().map_err(|error| context.refuse(Cause::BadRequest, error))?;
    onramps.connect(caller, &address).await
}
