//! Puts a view in force, keeps it on disk, and publishes it again whenever something in it expires.
//!
//! An update costs what it changes: it is appended to the file, which is written anew only when it has doubled.

use std::{sync::Arc, time::Duration};

use overlay_daemon::DataDir;
use overlay_proto::{Timestamp, View, wire::Changes};
use parking_lot::Mutex;
use prometheus::IntGauge;
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use super::store::{self, Snapshot};
use crate::link::Links;

/// Timers don't follow a step of the wall clock, so it is read at least this often while anything is due to expire.
const CLOCK_CHECK: Duration = Duration::from_secs(1);
/// After a failed write, such as to a full disk.
const SAVE_RETRY: Duration = Duration::from_secs(1);
/// What may be appended to even the smallest file, since writing it anew takes two syncs.
const LEAST_ROOM: usize = 16 << 10;
/// The changes that may wait for a slow disk. Past this they are dropped, and the whole view is written.
const BACKLOG: usize = 256;

pub struct Publisher {
    data: Arc<DataDir>,
    holder: Vec<u8>,
    links: Arc<Links>,
    routes: IntGauge,
    view: Arc<watch::Sender<Arc<View>>>,
    /// What leads from the last view that went to disk to the one in force. `None` if all of it has to be written.
    backlog: Mutex<Option<Vec<Changes>>>,
    /// The view may have something new that expires.
    timed: Notify,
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
            backlog: Mutex::default(),
            timed: Notify::new(),
            applied: Default::default(),
            saved: Default::default(),
        }
    }

    /// Returns the count that `saved` reaches when this view is on disk. `changes` lead to it from the view in force,
    /// unless it starts afresh.
    pub(super) fn apply(&self, view: View, changes: Option<Vec<Changes>>, controllers: Vec<String>) -> u64 {
        if changes.as_ref().is_none_or(|changes| changes.iter().any(may_expire)) {
            self.timed.notify_one();
        }
        let mut backlog = self.backlog.lock();
        match (&mut *backlog, changes) {
            (Some(backlog), Some(changes)) if backlog.len() < BACKLOG && controllers.is_empty() => {
                backlog.extend(changes)
            }
            _ => *backlog = None,
        }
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
        // The bytes that may still be appended.
        let (mut applied, mut room) = (self.applied.subscribe(), 0usize);
        while applied.wait_for(|(count, _)| *count > *self.saved.borrow()).await.is_ok() {
            let ((count, controllers), view) = (applied.borrow().clone(), self.view.borrow().clone());
            let backlog = self.backlog.lock().replace(Vec::new());
            let written = if let Some(later) = backlog.filter(|_| room > 0) {
                let appended = store::append(&self.data, Snapshot { later, ..Snapshot::default() }).await;
                appended.map(|size| room.saturating_sub(size))
            } else {
                let (holder, later) = (self.holder.clone(), Vec::new());
                let snapshot =
                    move || Snapshot { holder, view: view.changes_since(&View::default()), controllers, later };
                store::save(&self.data, snapshot).await.map(|size| size.max(LEAST_ROOM))
            };
            room = *written.as_ref().unwrap_or(&0);
            match written {
                Ok(_) => _ = self.saved.send_replace(count),
                Err(error) => {
                    tracing::error!("{error:#}");
                    sleep(SAVE_RETRY).await;
                }
            }
        }
    }

    async fn expire(&self) {
        let mut since = Timestamp::now();
        loop {
            let next = self.view.borrow().next_expiry(since);
            let due = async {
                while let Some(next) = next.filter(|next| !Timestamp::now().is_past(*next)) {
                    sleep(Timestamp::now().until(next).min(CLOCK_CHECK)).await;
                }
            };
            tokio::select! {
                () = self.timed.notified() => {}
                () = due, if next.is_some() => {
                    since = Timestamp::now();
                    self.view.send_modify(|view| *view = Arc::new(View::clone(view)));
                }
            }
        }
    }
}

fn may_expire(Changes { grants, tokens, routes, .. }: &Changes) -> bool {
    !grants.is_empty() || !tokens.is_empty() || routes.iter().any(|route| !route.statics.is_empty())
}
