//! Puts a view in force, keeps it on disk, and publishes it again whenever something in it expires.

use std::{sync::Arc, time::Duration};

use overlay_daemon::DataDir;
use overlay_proto::{Timestamp, View};
use prometheus::IntGauge;
use tokio::{sync::watch, time::sleep};

use super::store::{self, Snapshot};
use crate::link::Links;

/// Timers don't follow a step of the wall clock, so it is read at least this often while anything is due to expire.
const CLOCK_CHECK: Duration = Duration::from_secs(1);
/// After a failed write, such as to a full disk.
const SAVE_RETRY: Duration = Duration::from_secs(1);

pub struct Publisher {
    data: Arc<DataDir>,
    holder: Vec<u8>,
    links: Arc<Links>,
    routes: IntGauge,
    view: Arc<watch::Sender<Arc<View>>>,
    /// How many views have been put in force, with the controllers that came last.
    pub(super) applied: watch::Sender<(u64, Vec<String>)>,
    /// How many of them are on disk.
    pub(super) saved: watch::Sender<u64>,
}

impl Publisher {
    pub fn new(
        data: Arc<DataDir>,
        holder: &[u8],
        links: Arc<Links>,
        routes: IntGauge,
        view: Arc<watch::Sender<Arc<View>>>,
    ) -> Self {
        links.declare(&view.borrow());
        routes.set(view.borrow().routes.len() as i64);
        Self {
            data,
            holder: holder.to_vec(),
            links,
            routes,
            view,
            applied: Default::default(),
            saved: Default::default(),
        }
    }

    /// Returns the count that `saved` reaches when this view is on disk.
    pub(super) fn apply(&self, view: View, controllers: Vec<String>) -> u64 {
        if !view.neighbours.ptr_eq(&self.view.borrow().neighbours) {
            self.links.declare(&view);
        }
        self.routes.set(view.routes.len() as i64);
        self.view.send_replace(Arc::new(view));
        self.applied.send_modify(|applied| {
            applied.0 += 1;
            if !controllers.is_empty() {
                applied.1 = controllers;
            }
        });
        self.applied.borrow().0
    }

    pub(super) async fn run(&self) {
        tokio::join!(self.save(), self.expire());
    }

    async fn save(&self) {
        let mut applied = self.applied.subscribe();
        while applied.wait_for(|(count, _)| *count > *self.saved.borrow()).await.is_ok() {
            let ((count, controllers), view) = (applied.borrow().clone(), self.view.borrow().clone());
            let holder = self.holder.clone();
            let snapshot = move || Snapshot { holder, view: view.changes_since(&View::default()), controllers };
            match store::save(&self.data, snapshot).await {
                Ok(()) => _ = self.saved.send_replace(count),
                Err(error) => {
                    tracing::error!("{error:#}");
                    sleep(SAVE_RETRY).await;
                }
            }
        }
    }

    async fn expire(&self) {
        let (mut views, mut since) = (self.view.subscribe(), Timestamp::now());
        loop {
            let next = views.borrow_and_update().next_expiry(since);
            let due = async {
                while let Some(next) = next.filter(|next| !Timestamp::now().is_past(*next)) {
                    sleep(Timestamp::now().until(next).min(CLOCK_CHECK)).await;
                }
            };
            tokio::select! {
                _ = views.changed() => {}
                () = due, if next.is_some() => {
                    since = Timestamp::now();
                    self.view.send_modify(|view| *view = Arc::new(View::clone(view)));
                }
            }
        }
    }
}
