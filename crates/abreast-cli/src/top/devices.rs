//! How busy and how full this machine's devices are.

use abreast_devices::lease::{Holder, Leases};
use abreast_devices::nvml::{self, Driver};
use abreast_devices::{Gpu, cpu, memory};
use procfs_core::{FromRead, LoadAverage};
use serde::Serialize;

use crate::say;

/// A reading of one device. What cannot be read is `None`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Device {
    /// `CPU`, or `GPU 0`.
    pub id: String,
    pub name: String,
    /// In percent. For the CPU it is the last minute's load, as a part of the cores.
    pub busy: Option<u32>,
    pub memory_used: Option<u64>,
    pub memory_total: Option<u64>,
    /// Who has it, or what is wrong with it.
    pub status: String,
}

/// Keeps the GPU driver open between readings, since opening it may take seconds.
pub struct Probe {
    driver: Result<Option<Driver>, nvml::Error>,
    leases: Leases,
}

impl Probe {
    pub fn open() -> Self {
        Self { driver: Driver::open(), leases: Leases::from_env() }
    }

    pub fn read(&self) -> Vec<Device> {
        let broken = |error: &nvml::Error| {
            vec![Device { id: "GPU".to_owned(), status: error.to_string(), ..Device::default() }]
        };
        let gpus = match self.driver.as_ref().map(|found| found.as_ref().map(Driver::gpus)) {
            Ok(None) => vec![],
            Ok(Some(Ok(gpus))) => gpus.into_iter().map(|gpu| self.gpu(gpu)).collect(),
            Ok(Some(Err(error))) => broken(&error),
            Err(error) => broken(error),
        };
        [host()].into_iter().chain(gpus).collect()
    }

    fn gpu(&self, gpu: Gpu) -> Device {
        let leased = || {
            let Holder { script, user, pid, .. } = self.leases.holder(&gpu.uuid)?;
            let known = [script, user, pid.map(|pid| format!("pid {pid}"))].into_iter().flatten();
            Some(["leased".to_owned()].into_iter().chain(known).collect::<Vec<_>>().join(", "))
        };
        let is_used = gpu.processes.as_ref().is_some_and(|processes| !processes.is_empty());
        let unleased = || if is_used { "in use" } else { "" }.to_owned();
        Device {
            id: format!("GPU {}", gpu.card),
            status: gpu.fault.clone().or_else(leased).unwrap_or_else(unleased),
            name: gpu.name,
            busy: gpu.utilization,
            memory_used: gpu.memory.map(|memory| memory.used),
            memory_total: gpu.memory.map(|memory| memory.total),
        }
    }
}

fn host() -> Device {
    let (cores, (memory_used, memory_total)) = (cpu::cores(), memory::used_and_total().unzip());
    let load = LoadAverage::from_file("/proc/loadavg").ok().map(|load| load.one);
    Device {
        id: "CPU".to_owned(),
        name: say::count(cores, "core"),
        busy: load.map(|load| (100.0 * load / cores as f32).round().min(100.0) as u32),
        memory_used,
        memory_total,
        status: load.map_or(String::new(), |load| format!("load {load:.1}")),
    }
}
