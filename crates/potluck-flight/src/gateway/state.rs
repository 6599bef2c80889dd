//! What all the connections of a gateway share.

use std::ffi::OsString;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use potluck_hub::client::Sharing;
use potluck_hub::protocol::Profile;
use potluck_link::{RuntimeDir, Token};

use crate::{Endpoint, Listing};

pub struct Gateway {
    pub endpoint: Endpoint,
    pub token: Token,
    pub hub_command: Vec<OsString>,
    /// A feed is listed for as long as one of its trainers holds its entry.
    pub feeds: Mutex<Vec<Weak<Listing>>>,
}

impl Gateway {
    pub fn list(&self, feed: Listing) -> Arc<Listing> {
        let feed = Arc::new(feed);
        self.feeds.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(&feed));
        feed
    }

    pub fn feeds(&self) -> Vec<Listing> {
        let mut feeds = self.feeds.lock().unwrap_or_else(PoisonError::into_inner);
        feeds.retain(|feed| feed.strong_count() > 0);
        let live = feeds.iter().filter_map(Weak::upgrade);
        let mut sorted: Vec<_> = live.map(Arc::unwrap_or_clone).collect();
        sorted.sort();
        sorted.dedup_by(|a, b| {
            (&a.name, &a.order, &a.fingerprint) == (&b.name, &b.order, &b.fingerprint)
        });
        sorted
    }

    /// How to reach a feed's hub, as a trainer of this host would.
    pub fn sharing(&self, feed: &Listing) -> Sharing {
        Sharing {
            name: feed.name.clone(),
            order: feed.order.clone(),
            fingerprint: self.endpoint.scope(&feed.fingerprint),
            parts: feed.parts.clone(),
            window_bytes: feed.window_bytes,
            directory: RuntimeDir::default_path(),
            hub_command: self.hub_command.clone(),
            lends_only: false,
            job: rand::random(),
            profile: Profile::default(),
        }
    }
}
