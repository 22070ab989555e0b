//! Being on call: faults under a real Prometheus, their remedies, rollouts and the authority. It needs the lab.

mod authority;
mod faults;
mod platforms;
mod prometheus;
mod remedies;
mod rollouts;
mod visibility;
