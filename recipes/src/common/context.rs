//! The client, path and node data that a recipe operates with.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use arcstr::{ArcStr, Substr};
use zk_curator::{Curator, Error, ErrorKind, Result, path};

/// A client, a validated path, and the data for the nodes that the recipe creates.
///
/// Two contexts are equal if they have the same server path and share a session, regardless of
/// namespace.
#[derive(Clone)]
pub(crate) struct RecipeContext(Arc<ContextFields>);

#[derive(Clone)]
pub(crate) struct ContextFields {
    pub client: Curator,
    /// The client-side path. `path` is a suffix of `server_path`, and shares its allocation, unless
    /// `path` is the root of a chroot or a namespace.
    pub path: Substr,
    pub server_path: ArcStr,
    pub data: Arc<[u8]>,
}

impl RecipeContext {
    pub fn new(client: &Curator, path: &str) -> Result<Self> {
        let server_path = client.server_path(path)?;
        Ok(Self::from_paths(
            client,
            path::normalize(path)?,
            &server_path,
            client.default_data(),
        ))
    }

    fn from_paths(client: &Curator, path: &str, server_path: &str, data: Arc<[u8]>) -> Self {
        let server_path = ArcStr::from(server_path);
        let root_prefix = server_path.strip_suffix(path);
        let path =
            root_prefix.map_or_else(|| path.into(), |prefix| server_path.substr(prefix.len()..));
        Self(Arc::new(ContextFields {
            client: client.clone(),
            path,
            server_path,
            data,
        }))
    }

    pub fn create_child_context(&self, name: &str) -> Self {
        let path = path::join(&self.path, name);
        let server_path = path::join(&self.server_path, name);
        Self::from_paths(&self.client, &path, &server_path, self.data.clone())
    }

    pub fn with_data(self, data: impl AsRef<[u8]>) -> Self {
        Self(Arc::new(ContextFields {
            data: data.as_ref().into(),
            ..Arc::unwrap_or_clone(self.0)
        }))
    }

    pub fn create_acquire_error(&self, kind: ErrorKind, cause: impl fmt::Display) -> Error {
        Error::new(kind, "acquire", &self.path, cause)
    }

    /// Publishes `error` as a background error of the client. `Closed` is not published, because
    /// the user has closed the client deliberately.
    pub fn report_error(&self, error: &Error) {
        if error.kind() != ErrorKind::Closed {
            self.client.report_background_error(error.clone());
        }
    }
}

impl Deref for RecipeContext {
    type Target = ContextFields;

    fn deref(&self) -> &ContextFields {
        &self.0
    }
}

impl PartialEq for RecipeContext {
    fn eq(&self, other: &Self) -> bool {
        self.server_path == other.server_path && self.client.shares_session_with(&other.client)
    }
}

impl Eq for RecipeContext {}

impl Hash for RecipeContext {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.server_path.hash(state);
    }
}

impl fmt::Debug for RecipeContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}
