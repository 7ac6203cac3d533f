//! Checks mutual exclusion and fencing across the grants of one trial.

use std::cell::RefCell;

use zk_curator_recipes::ops::Op;
use zk_curator_recipes::{CreateMode, ErrorKind, Held, Result};
use zk_curator_test::sweep::{Fault, Trial};

use crate::outcomes::{ignore_expected_error, read_optional_data};

const ENTRY_NAME_PREFIX: &str = "entry-";

/// The grants of one lock or election, any two of which conflict.
pub struct GrantLog<'a> {
    trial: &'a Trial<'a>,
    grants: RefCell<Vec<Held>>,
    committed_tokens: RefCell<Vec<i64>>,
}

impl<'a> GrantLog<'a> {
    pub fn new(trial: &'a Trial<'a>) -> Self {
        Self {
            trial,
            grants: RefCell::default(),
            committed_tokens: RefCell::default(),
        }
    }

    /// Records `held_lock`. Asserts that no earlier grant is still held, unless the trial has
    /// `Fault::DeleteNode`.
    pub fn record_grant(&self, held_lock: &Held) {
        let mut grants = self.grants.borrow_mut();
        assert!(
            !grants.iter().any(Held::is_held) || self.trial.has_fault(Fault::DeleteNode),
            "{held_lock:?} was granted while one of {grants:?} was held"
        );
        grants.push(held_lock.clone());
    }

    /// Records `held_lock`, and creates a sequential node with its token in a fenced transaction.
    pub async fn run_critical_section(&self, held_lock: &Held) -> Result<()> {
        self.record_grant(held_lock);
        let token: i64 = held_lock.fencing_token().into();
        let create = Op::create(format!("/{ENTRY_NAME_PREFIX}"), token.to_string());
        let result = held_lock
            .transaction()
            .op(create.mode(CreateMode::PersistentSequential))
            .await;
        if result
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::LockLost)
        {
            held_lock.lost().await;
        }
        let output = ignore_expected_error(self.trial, result)?;
        self.committed_tokens
            .borrow_mut()
            .extend(output.map(|_| token));
        Ok(())
    }

    /// Asserts that the fenced writes committed in token order, each at most once.
    pub async fn assert_writes_ordered(&self) -> Result<()> {
        let peer = self.trial.peer();
        let mut names = peer.get_children("/").await?;
        names.retain(|name| name.starts_with(ENTRY_NAME_PREFIX));
        names.sort();
        let mut tokens = Vec::<i64>::new();
        for name in names {
            // A second fault, `Fault::DeleteNode`, can delete an entry after `get_children`.
            if let Some(data) = read_optional_data(peer, &format!("/{name}")).await {
                tokens.push(String::from_utf8(data).unwrap().parse().unwrap());
            }
        }
        let committed_tokens = self.committed_tokens.borrow();
        assert!(
            tokens.is_sorted_by(|previous_token, token| previous_token < token)
                && (committed_tokens.iter().all(|token| tokens.contains(token))
                    || self.trial.has_fault(Fault::DeleteNode)),
            "tokens {tokens:?} must increase and include committed_tokens {committed_tokens:?}"
        );
        Ok(())
    }
}
