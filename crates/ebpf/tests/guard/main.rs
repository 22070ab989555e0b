//! The guard on the running kernel, driven by raw system calls as a pod without the shim would make them.
//!
//! A test of a refusal also removes the program that refuses, and shows that the same call then succeeds.

#![allow(unsafe_code)]

mod admission;
mod boundary;
mod calls;
mod connections;
mod flows;
mod isolation;
mod layout;
mod rig;
mod roce;
mod swap;
