//! Finds a machine's GPUs, cores and memory, and leases GPUs to runs.
//!
//! [`nvml`] lists the cards and [`visible`] narrows the list as CUDA would. [`claim`] decides which
//! of them a run gets, and holds them with the locks of [`lease`]. [`cluster`] recognises a process
//! that another launcher has started as one rank of a job, [`peers`] lets only that job's ranks
//! reach it, and [`connections`] notices when a rank on another machine is lost. Nothing here
//! creates a CUDA context.

pub mod claim;
pub mod cluster;
pub mod connections;
pub mod cpu;
mod gpu;
pub mod lease;
pub mod machine;
pub mod memory;
pub mod nvml;
pub mod peers;
mod ranking;
pub mod visible;

pub use crate::gpu::{ComputeMode, Gpu, Link, Memory, Process};
