//! The preloaded library that swaps sockets at connect and accept.
