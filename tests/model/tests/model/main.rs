//! Checks the models with the product's rules, and with each safety rule weakened.

mod lease;
mod queue;
