//! The guard, and the kernel calls that hostlane's daemons share.
