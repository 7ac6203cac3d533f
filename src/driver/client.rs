//! The requests of one connection. Paths are server paths, and each request is passed to the
//! connection when its future is first polled.

use std::sync::Arc;

use zookeeper_client::{self as zk, AddWatchMode, MultiReadResult};

use super::errors::{convert_create_error, convert_error};
use super::multi::{self, MultiError, MultiOp, NewNode, OpOutput};
use super::watchers::{OneTimeWatcher, PersistentWatcher, WatchDepth, wrap_one_time_watcher};
use crate::error::Result;
use crate::path::NodePath;
use crate::types::{Acl, AuthUser, NodeData, Stat};

#[derive(Clone)]
pub(crate) struct Client(pub(super) Arc<zk::Client>);

impl Client {
    pub(super) fn new(client: zk::Client) -> Self {
        Self(Arc::new(client))
    }

    pub async fn get_stat(&self, path: &str) -> Result<Option<Stat>> {
        self.0.check_stat(path).await.map_err(convert_error)
    }

    pub async fn get_data(&self, path: &str) -> Result<NodeData> {
        self.0.get_data(path).await.map_err(convert_error)
    }

    /// Reads all `paths` in one request, and returns one result for each path.
    pub async fn get_data_of_each(&self, paths: &[&str]) -> Result<Vec<Result<NodeData>>> {
        let mut reader = self.0.new_multi_reader();
        for path in paths {
            reader.add_get_data(path).map_err(convert_error)?;
        }
        let convert_result = |result| match result {
            MultiReadResult::Data { data, stat } => Ok((data, stat)),
            MultiReadResult::Error { err } => Err(convert_error(err)),
            _ => Err(convert_error(zk::Error::MarshallingError)),
        };
        let results = reader.commit().await.map_err(convert_error)?;
        Ok(results.into_iter().map(convert_result).collect())
    }

    pub async fn get_children(&self, path: &str) -> Result<(Vec<String>, Stat)> {
        self.0.get_children(path).await.map_err(convert_error)
    }

    pub async fn get_acl(&self, path: &str) -> Result<(Vec<Acl>, Stat)> {
        self.0.get_acl(path).await.map_err(convert_error)
    }

    pub async fn list_ephemerals(&self) -> Result<Vec<String>> {
        self.0.list_ephemerals("/").await.map_err(convert_error)
    }

    pub async fn list_identities(&self) -> Result<Vec<AuthUser>> {
        self.0.list_auth_users().await.map_err(convert_error)
    }

    pub async fn sync_path(&self, path: &str) -> Result<()> {
        self.0.sync(path).await.map_err(convert_error)
    }

    pub async fn watch_stat(&self, path: &str) -> Result<(Option<Stat>, OneTimeWatcher)> {
        let (stat, watcher) = self
            .0
            .check_and_watch_stat(path)
            .await
            .map_err(convert_error)?;
        Ok((stat, wrap_one_time_watcher(watcher)))
    }

    pub async fn watch_data(&self, path: &str) -> Result<(NodeData, OneTimeWatcher)> {
        let (data, stat, watcher) = self
            .0
            .get_and_watch_data(path)
            .await
            .map_err(convert_error)?;
        Ok(((data, stat), wrap_one_time_watcher(watcher)))
    }

    pub async fn watch_children(
        &self,
        path: &str,
    ) -> Result<((Vec<String>, Stat), OneTimeWatcher)> {
        let response = self.0.get_and_watch_children(path).await;
        let (child_names, stat, watcher) = response.map_err(convert_error)?;
        Ok(((child_names, stat), wrap_one_time_watcher(watcher)))
    }

    pub async fn add_watch(&self, path: &str, depth: WatchDepth) -> Result<PersistentWatcher> {
        let mode = match depth {
            WatchDepth::Node => AddWatchMode::Persistent,
            WatchDepth::Subtree => AddWatchMode::PersistentRecursive,
        };
        let watcher = self.0.watch(path, mode).await.map_err(convert_error)?;
        Ok(PersistentWatcher::new(watcher))
    }

    pub async fn create_node(&self, node: &NewNode) -> Result<(NodePath, Stat)> {
        let requested_path = node.path.server_path();
        let response = self
            .0
            .create(requested_path, &node.data, &node.to_create_options())
            .await;
        let (stat, sequence) = response.map_err(convert_create_error)?;
        let path = match node.is_sequential() {
            true => node
                .path
                .with_server_path(&format!("{requested_path}{sequence}")),
            false => node.path.clone(),
        };
        Ok((path, stat))
    }

    pub async fn set_data(&self, path: &str, data: &[u8], version: Option<i32>) -> Result<Stat> {
        self.0
            .set_data(path, data, version)
            .await
            .map_err(convert_error)
    }

    pub async fn set_acl(&self, path: &str, acl: &[Acl], version: Option<i32>) -> Result<Stat> {
        self.0
            .set_acl(path, acl, version)
            .await
            .map_err(convert_error)
    }

    pub async fn delete_node(&self, path: &str, version: Option<i32>) -> Result<()> {
        self.0.delete(path, version).await.map_err(convert_error)
    }

    pub async fn commit_multi(&self, ops: &[MultiOp]) -> Result<Vec<OpOutput>, MultiError> {
        multi::commit_transaction(&self.0, ops).await
    }
}
