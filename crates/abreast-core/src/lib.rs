//! The decisions of abreast, free of I/O.

pub mod units;

pub mod compare;
pub mod message;
pub mod planner;
pub mod shares;
pub mod tracker;
