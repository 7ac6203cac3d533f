//! Observes an election without being a candidate.

use std::sync::Arc;

use futures::{Stream, stream};
use parking_lot::Mutex;
use zk_curator::session::Session;
use zk_curator::{Curator, LockKind, Result, SessionId, path};

use crate::Participant;
use crate::common::{self, AttemptResult, Backoff, RecipeContext, RetryLimit, SessionAccess};
use crate::lock_queue::{Entry, QueueFamily, read_queue};
use crate::locks::participants;

/// Reads the candidates and the leader of an election, without being a candidate.
///
/// ```no_run
/// use futures::TryStreamExt;
/// use zk_curator_recipes::{Curator, LeaderObserver, Result};
///
/// # async fn run(client: Curator) -> Result<()> {
/// let mut leaders = LeaderObserver::of_latches(&client, "/election/scheduler")?.changes();
/// while let Some(leader) = leaders.try_next().await? {
///     println!("send jobs to {:?}", leader.as_ref().map(|leader| leader.id()));
/// }
/// # Ok(())
/// # }
/// ```
///
/// The observer reports the server's view, so it shows a disconnected leader until that leader's
/// session expires.
#[derive(Clone, Debug)]
pub struct LeaderObserver {
    context: RecipeContext,
    family: QueueFamily,
}

/// The candidates of one listing in order, and the index of the first candidate that may still
/// exist.
#[derive(Clone)]
struct CandidateListing {
    session_id: SessionId,
    candidates: Arc<[Entry]>,
    next_index: usize,
}

/// The leader that a stream of changes has last reported.
#[derive(Default)]
struct ReportedLeader {
    /// The outer `None` means that nothing has been reported yet, and the inner `None` means that
    /// there was no leader.
    path: Option<Option<String>>,
    listing: Mutex<Option<CandidateListing>>,
}

impl LeaderObserver {
    /// Observes the [`LeaderLatch`](crate::LeaderLatch)es at `path`. The call does no I/O.
    pub fn of_latches(client: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Ok(Self::new(
            RecipeContext::new(client, path.as_ref())?,
            LockKind::Latch,
        ))
    }

    /// Observes the [`LeaderSelector`](crate::LeaderSelector)s at `path`. The call does no I/O.
    pub fn of_selectors(client: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Ok(Self::new(
            RecipeContext::new(client, path.as_ref())?,
            LockKind::Lock,
        ))
    }

    pub(super) fn new(context: RecipeContext, kind: LockKind) -> Self {
        Self {
            context,
            family: QueueFamily::from_kind(kind),
        }
    }

    /// The candidates in order, the leader first.
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        participants::list_participants(&self.context, self.family).await
    }

    /// The current leader, or `None` if there are no candidates.
    pub async fn leader(&self) -> Result<Option<Participant>> {
        let read_leader = async |session| self.read_leader(&session, &Mutex::default()).await;
        let result = self.context.client.with_retries(read_leader).await;
        result.map_err(|error| error.during("read the leader of", &self.context.path))
    }

    /// Returns a stream of the current leader, and then each new leader. A consumer that lags
    /// receives only the latest leader.
    ///
    /// The stream continues across outages, and on a read-only session. The stream ends after an
    /// error, such as [`Closed`](crate::ErrorKind::Closed).
    pub fn changes(
        &self,
    ) -> impl Stream<Item = Result<Option<Participant>>> + Send + Unpin + use<> {
        Box::pin(stream::try_unfold(
            (self.clone(), ReportedLeader::default()),
            async |(observer, mut reported_leader): (Self, ReportedLeader)| {
                let backoff = Backoff::new(SessionAccess::Read);
                let run_attempt =
                    |session| observer.wait_for_new_leader(session, &reported_leader, &backoff);
                let leader = common::retry_across_sessions(
                    &observer.context,
                    RetryLimit::Unlimited(&backoff),
                    run_attempt,
                )
                .await?;
                reported_leader.path = Some(leader.as_ref().map(|leader| leader.path.clone()));
                Ok(Some((leader, (observer, reported_leader))))
            },
        ))
    }

    /// Waits until the path of the leader's node differs from `reported_leader.path`.
    async fn wait_for_new_leader(
        &self,
        session: Session,
        reported_leader: &ReportedLeader,
        backoff: &Backoff,
    ) -> AttemptResult<Option<Participant>> {
        let read_leader = || self.read_leader(&session, &reported_leader.listing);
        loop {
            let leader = read_leader().await?;
            backoff.reset_failures();
            if reported_leader.path.as_ref().map(Option::as_deref)
                != Some(leader.as_ref().map(|leader| &*leader.path))
            {
                return Ok(leader);
            }
            if let Some(leader) = leader {
                common::wait_until_deleted(session.clone(), leader.path).await?;
                continue;
            }
            let (_, watch) = common::list_and_watch_children(&session, &self.context.path).await?;
            // A candidate may have joined before the watch was set.
            if read_leader().await?.is_none() {
                watch.await;
            }
        }
    }

    /// Reads the first candidate that still exists, and updates `cached_listing`.
    ///
    /// New candidates join at the end of the queue, so one listing is reused for many successive
    /// leaders.
    async fn read_leader(
        &self,
        session: &Session,
        cached_listing: &Mutex<Option<CandidateListing>>,
    ) -> Result<Option<Participant>> {
        let parent = &*self.context.path;
        let mut listing = cached_listing.lock().take();
        listing.take_if(|listing| listing.session_id != session.id());
        loop {
            let CandidateListing {
                session_id,
                candidates,
                next_index,
            } = match listing.take() {
                Some(listing) => listing,
                None => self.list_candidates(session).await?,
            };
            if candidates.is_empty() {
                return Ok(None);
            }
            // At most 2 candidates are read: the candidate at `next_index` (the previous leader)
            // and its successor. If both are deleted, a new listing costs less than more reads.
            for (index, Entry { name, .. }) in
                candidates.iter().enumerate().skip(next_index).take(2)
            {
                let node_read = session.get_data(&path::join(parent, name.as_str()));
                if let Some(node) = common::ignore_no_node(node_read.await)? {
                    *cached_listing.lock() = Some(CandidateListing {
                        session_id,
                        candidates: candidates.clone(),
                        next_index: index,
                    });
                    return Ok(Some(Participant::from_node(parent, name.clone(), node)));
                }
            }
        }
    }

    async fn list_candidates(&self, session: &Session) -> Result<CandidateListing> {
        let read_sorted_queue = async |session: Session, observer: Self| {
            let mut entries = read_queue(&session, &observer.context.path, observer.family).await?;
            entries.sort_unstable();
            Ok((observer.family, Arc::<[Entry]>::from(entries)))
        };
        let start_listing = || read_sorted_queue(session.clone(), self.clone());
        let (_, candidates) = match session
            .share_read(&self.context.path, start_listing())
            .await?
        {
            // An observer of the other kind of election at this path has started the listing.
            (family, _) if family != self.family => start_listing().await?,
            listing => listing,
        };
        Ok(CandidateListing {
            session_id: session.id(),
            candidates,
            next_index: 0,
        })
    }
}
