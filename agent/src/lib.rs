//! Overlay's agent: links, flows, nodes and onramps.
