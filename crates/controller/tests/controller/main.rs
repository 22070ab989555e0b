//! The controller from Kubernetes' objects to the routers' views and verdicts, with no cluster.

mod addresses;
mod api;
mod keys;
mod naive;
mod parsers;
mod policy;
mod random_clusters;
mod refusals;
mod server;
mod services;
mod settings;
mod streams;
mod tiers;
mod world;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0x686f_7374), failure_persistence: None, ..Config::default() }
}
