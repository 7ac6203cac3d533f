//! A sorted map with one small allocation for a single entry, for keys that mostly increase.

use std::collections::VecDeque;

use super::contender::ContenderId;

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct ContenderMap<T, K = ContenderId> {
    /// The entries, sorted by key. A removed entry keeps its slot until the empty slots are the
    /// majority, because removing from the middle takes linear time. The first slot is never empty.
    slots: VecDeque<(K, Option<T>)>,
    len: usize,
}

impl<T, K> Default for ContenderMap<T, K> {
    fn default() -> Self {
        Self {
            // Most queues never have a second local contender.
            slots: VecDeque::with_capacity(1),
            len: 0,
        }
    }
}

impl<T, K: Copy + Ord> ContenderMap<T, K> {
    fn find_index(&self, key: K) -> Result<usize, usize> {
        self.slots.binary_search_by_key(&key, |(key, _)| *key)
    }

    pub fn insert(&mut self, key: K, value: T) {
        let index = self.find_index(key).unwrap_or_else(|index| {
            self.slots.insert(index, (key, None));
            index
        });
        self.len += usize::from(self.slots[index].1.replace(value).is_none());
    }

    pub fn remove(&mut self, key: K) -> Option<T> {
        let index = self.find_index(key).ok()?;
        let value = self.slots[index].1.take()?;
        self.len -= 1;
        while self
            .slots
            .pop_front_if(|(_, value)| value.is_none())
            .is_some()
        {}
        if self.slots.len() > 2 * self.len {
            self.slots.retain(|(_, value)| value.is_some());
        }
        Some(value)
    }

    pub fn get(&self, key: K) -> Option<&T> {
        self.slots[self.find_index(key).ok()?].1.as_ref()
    }

    pub fn get_mut(&mut self, key: K) -> Option<&mut T> {
        let index = self.find_index(key).ok()?;
        self.slots[index].1.as_mut()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn first_key(&self) -> Option<K> {
        self.slots.front().map(|(key, _)| *key)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().filter_map(|(_, value)| value.as_ref())
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (K, &mut T)> {
        self.slots
            .iter_mut()
            .filter_map(|(key, value)| Some((*key, value.as_mut()?)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::{ProptestConfig, any, prop, prop_assert, prop_assert_eq, proptest};
    use proptest::test_runner::RngSeed;

    use super::ContenderMap;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn contender_map_matches_btree_map(
            operations in prop::collection::vec((0..16u64, any::<Option<u8>>()), 0..64),
        ) {
            let mut map = ContenderMap::default();
            let mut model = BTreeMap::new();
            for (id, value) in operations {
                if let Some(value) = value {
                    map.insert(id, value);
                    model.insert(id, value);
                } else {
                    prop_assert_eq!(map.remove(id), model.remove(&id));
                }
                prop_assert!((0..16).all(|id| map.get(id) == model.get(&id)));
                prop_assert_eq!(map.len(), model.len());
                prop_assert_eq!(map.first_key(), model.keys().next().copied());
                prop_assert!(map.slots.len() <= 2 * model.len());
                prop_assert!(map.values().eq(model.values()));
            }
        }
    }
}
