//! What the router needs in order to talk to the keeper.

pub mod control;
