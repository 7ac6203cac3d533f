//! Determines which paths a cache contains.

use std::iter::successors;
use std::sync::Arc;

use zk_curator::path;
use zk_curator::threads::run_callback;

use crate::common::RecipeContext;

type PathFilter = Box<dyn Fn(&str) -> bool + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CacheDepth {
    Node,
    Children,
    Subtree,
}

pub(super) struct CacheSettings {
    pub context: RecipeContext,
    pub depth: CacheDepth,
    pub filter: Option<PathFilter>,
    pub is_compressed: bool,
}

impl CacheSettings {
    pub fn passes_filter(&self, path: &str) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter(path))
    }

    pub fn is_in_scope(&self, path: &str) -> bool {
        let root = &*self.context.path;
        let mut paths_below_root = successors(Some(path), |path| Some(path::split(path).0))
            .take_while(|path| path.len() > root.len());
        match self.depth {
            CacheDepth::Node => path == root,
            CacheDepth::Children => {
                path != root && path::split(path).0 == root && self.passes_filter(path)
            }
            CacheDepth::Subtree => paths_below_root.all(|path| self.passes_filter(path)),
        }
    }

    /// Returns the `paths` that satisfy `predicate`. `self.filter` is user code and may be slow, so
    /// the filter does not run on the session thread.
    pub async fn retain_paths(
        self: &Arc<Self>,
        mut paths: Vec<String>,
        predicate: fn(&Self, &str) -> bool,
    ) -> Vec<String> {
        let should_call_filter = self.filter.is_some() && !paths.is_empty();
        let settings = self.clone();
        let filter_paths = move || {
            paths.retain(|path| predicate(&settings, path));
            paths
        };
        if should_call_filter {
            run_callback(filter_paths).await
        } else {
            filter_paths()
        }
    }
}
