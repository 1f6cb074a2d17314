//! Overlay's command line.
