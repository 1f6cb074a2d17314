//! The allocator.

use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Rare enough that faulting the pages in again costs a busy daemon nothing to speak of.
const TRIM_EVERY: Duration = Duration::from_secs(2);

/// Gives free memory back to the system. mimalloc does so only while it allocates, so never once traffic has stopped.
pub(crate) async fn trim() {
    loop {
        tokio::time::sleep(TRIM_EVERY).await;
        mimalloc::collect(true);
    }
}
