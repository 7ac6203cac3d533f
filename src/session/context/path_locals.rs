//! Holds the values that all callers on one path share.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::path::NodePath;

type ValueMap = HashMap<(TypeId, Arc<str>), Weak<dyn Any + Send + Sync>>;

#[derive(Default)]
pub(crate) struct PathLocals(Mutex<ValueMap>);

impl PathLocals {
    /// Returns the value of type `T` for `path`. The value is created if no caller holds a
    /// reference to it.
    pub fn get_or_create<T: Default + Send + Sync + 'static>(&self, path: &NodePath) -> Arc<T> {
        let key = (TypeId::of::<T>(), path.shared_server_path());
        let mut values = self.0.lock();
        let value = values.get(&key).and_then(Weak::upgrade);
        if let Some(value) = value.and_then(|value| value.downcast().ok()) {
            return value;
        }
        // Unused entries are removed only before the table would grow, in amortized constant time.
        if values.len() == values.capacity() {
            values.retain(|_, value| value.strong_count() > 0);
            let live_count = values.len();
            values.shrink_to(2 * live_count);
            values.reserve(live_count);
        }
        let value = Arc::<T>::default();
        values.insert(key, Arc::downgrade(&value) as _);
        value
    }
}
