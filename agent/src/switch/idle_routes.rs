//! Static routes that end when unused. The agent stops using one by itself, and asks the controller to remove it.

use std::{
    borrow::Cow,
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use overlay_proto::{
    Pattern, View,
    wire::{IdleRoute, Lapsed},
};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{Switch, routing::Way};
use crate::context::Request;

/// How often the routes are looked at, while there are any.
const SWEEP: Duration = Duration::from_millis(250);

/// A neighbour, and a route through it.
type Key = (String, IdleRoute);

#[derive(Default)]
pub struct IdleRoutes {
    /// When each route was last let go of. Each flow on it holds a reference.
    last_used: Mutex<HashMap<Key, Arc<Mutex<Instant>>>>,
    lapsed: Mutex<Vec<Key>>,
}

/// Keeps a route in use.
pub struct Hold(Arc<Mutex<Instant>>);

impl Drop for Hold {
    fn drop(&mut self) {
        *self.0.lock() = Instant::now();
    }
}

impl IdleRoutes {
    pub fn hold(&self, way: &Way) -> Option<Hold> {
        let key = (way.link.name.to_string(), way.idle.clone()?);
        Some(Hold(self.last_used.lock().entry(key).or_insert_with(|| Arc::new(Instant::now().into())).clone()))
    }

    /// The view as it will be once the controller has removed what has lapsed.
    pub fn without_lapsed<'a>(&self, view: &'a View) -> Cow<'a, View> {
        let mut view = Cow::Borrowed(view);
        for (via, idle) in &*self.lapsed.lock() {
            if view.neighbours.get(via.as_str()).is_some_and(|neighbour| neighbour.idle_routes.contains(idle))
                && let Ok(pattern) = idle.pattern.parse::<Pattern>()
                && let Some(route) = view.to_mut().routes.get_mut(&pattern).map(Arc::make_mut)
            {
                route.statics.iter_mut().filter(|hop| hop.neighbour == *via).for_each(|hop| hop.expires_at = 1);
            }
        }
        view
    }

    /// Returns whether the view has any such route.
    fn sweep(&self, view: &View, now: Instant) -> bool {
        let declared =
            view.neighbours.values().flat_map(|n| n.idle_routes.iter().map(|idle| (n.name.clone(), idle.clone())));
        let mut last_used = self.last_used.lock();
        let mut old = std::mem::take(&mut *last_used);
        last_used.extend(declared.map(|key| (key.clone(), old.remove(&key).unwrap_or_else(|| Arc::new(now.into())))));
        let unused = last_used.iter().filter(|((_, route), at)| {
            Arc::strong_count(at) == 1 && now.duration_since(*at.lock()) >= Duration::from_millis(route.idle_ms)
        });
        *self.lapsed.lock() = unused.map(|(key, _)| key.clone()).collect();
        !last_used.is_empty()
    }
}

impl Switch {
    pub async fn retire_idle_routes(self: Arc<Self>) {
        let mut views = self.context.view.clone();
        loop {
            let view = views.borrow_and_update().clone();
            let any = self.idle_routes.sweep(&view, Instant::now());
            drop(view);
            for (neighbour, route) in self.idle_routes.lapsed.lock().clone() {
                self.context.request(Request::Lapsed(Lapsed { neighbour, route: Some(route) }));
            }
            if !any && views.changed().await.is_err() {
                return;
            }
            sleep(SWEEP).await;
        }
    }
}
