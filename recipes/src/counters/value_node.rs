//! Reads and writes the node of an atomic value.

use zk_curator::ops::Create;
use zk_curator::{Error, ErrorKind, Result, Stat};

use crate::common::{RecipeContext, ignore_no_node, is_parent_only};
use crate::replicated::codec::{NodeValue, decode_value, get_exact_version};

#[derive(Clone)]
pub(super) struct ValueNode(pub RecipeContext);

pub(super) struct VersionedRead<T> {
    pub value: T,
    /// The node's stat, or `None` if the node does not exist.
    pub stat: Option<Stat>,
}

impl ValueNode {
    /// Reads the value and its stat. A missing or empty node has the value `T::default()`.
    pub async fn read_value<T: NodeValue>(&self) -> Result<VersionedRead<T>> {
        let Self(context) = self;
        let (data, stat) = ignore_no_node(context.client.get_data(&context.path).await)?.unzip();
        let value = match data.filter(|data| !data.is_empty()) {
            Some(data) => decode_value(&context.path, &data)?,
            None => T::default(),
        };
        Ok(VersionedRead { value, stat })
    }

    pub fn check_value_size(&self, value: &impl NodeValue) -> Result<()> {
        let Self(context) = self;
        let value_size = value.encode().len();
        let max_data_size = context.client.max_data_size(&context.path)?;
        if value_size <= max_data_size {
            return Ok(());
        }
        let cause = format!(
            "the value is {value_size} bytes, but max_request_size ({}) allows at most \
             {max_data_size}",
            context.client.max_request_size()
        );
        Err(Error::new(
            ErrorKind::LimitExceeded,
            "update",
            &context.path,
            cause,
        ))
    }

    /// Writes `value` if the node is still at the version of `expected_stat`, or creates the node
    /// if `expected_stat` is `None`. Every kind of conflict is reported as
    /// [`ErrorKind::BadVersion`].
    pub async fn write_value_if_unchanged(
        &self,
        expected_stat: Option<Stat>,
        value: &impl NodeValue,
    ) -> Result<Stat> {
        let client = &self.0.client;
        let path = &self.0.path;
        let result = match expected_stat {
            Some(stat) if is_parent_only(&stat) => {
                let cause = "the node is only a parent of other nodes, so the server may delete it \
                             as an empty container, with the value; use a dedicated path";
                return Err(Error::new(ErrorKind::InvalidData, "update", path, cause));
            }
            Some(stat) => {
                client
                    .set_data(path, value.encode())
                    .version(get_exact_version(path, &stat)?)
                    .await
            }
            None => self
                .build_create(value)
                .await
                .map(|created_node| created_node.stat),
        };
        result.map_err(|error| match error.kind() {
            ErrorKind::BadVersion | ErrorKind::NodeExists | ErrorKind::NoNode => {
                let expected_state = match expected_stat {
                    Some(stat) => format!("version {}", stat.version),
                    None => "no node".to_owned(),
                };
                let cause = format!(
                    "a concurrent write changed the node after it was read (expected \
                     {expected_state})"
                );
                Error::new(ErrorKind::BadVersion, "update", path, cause)
            }
            _ => error,
        })
    }

    /// Like `write_value_if_unchanged`, but returns false after a conflict.
    pub async fn try_write_value(
        &self,
        expected_stat: Option<Stat>,
        value: &impl NodeValue,
    ) -> Result<bool> {
        match self.write_value_if_unchanged(expected_stat, value).await {
            Err(conflict) if conflict.kind() == ErrorKind::BadVersion => Ok(false),
            result => result.map(|_| true),
        }
    }

    pub async fn write_value_unconditionally(&self, value: &impl NodeValue) -> Result<()> {
        let Self(context) = self;
        match ignore_no_node(context.client.set_data(&context.path, value.encode()).await)? {
            Some(_) => Ok(()),
            None => self.build_create(value).or_set_data().await.map(drop),
        }
    }

    fn build_create(&self, value: &impl NodeValue) -> Create {
        let Self(context) = self;
        context
            .client
            .create(&context.path)
            .data(value.encode())
            .creating_parent_containers_if_needed()
    }
}
