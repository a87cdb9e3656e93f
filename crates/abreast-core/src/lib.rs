//! The decisions of abreast, free of I/O.

pub mod compare;
pub mod fingerprint;
pub mod message;
pub mod owners;
pub mod planner;
pub mod shares;
pub mod tracker;
pub mod units;
