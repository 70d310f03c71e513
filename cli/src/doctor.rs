//! `mdtrt doctor`: says what this machine has, and proves that an all-reduce works on it.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use libloading::os::unix::Library;
use log::LevelFilter;
use mdtrt_comm::diagnostics::{self, GpuInfo, Link};
use mdtrt_comm::process::{Installed, mapped_files};
use mdtrt_comm::{Collective, DataType, Settings, settings};

use crate::installation::{self, Python};
use crate::measure::{self, Machine, Ranks, Workload, options};
use crate::print;

/// Check the driver, TensorRT, NCCL, cuBLASLt and the links between GPUs, and verify an all-reduce
#[derive(Args)]
pub struct Doctor {
    /// How many ranks to try [default: one for each GPU, at least 2]
    #[arg(short = 'n', value_name = "N", value_parser = options::ranks(1))]
    ranks: Option<usize>,
}

impl Doctor {
    pub fn execute(self) -> Result<ExitCode> {
        let python = Python::find(true);
        let settings = measure::prepare(LevelFilter::Info, python.as_ref())?;
        let describe = |it: Installed| format!("{} ({})", it.version, it.file.display());
        finding("mdtrt", load_library().map(describe))?;
        finding("Python", describe_python(python.as_ref()))?;
        let copies = tensorrt(python.map(|it| it.paths).unwrap_or_default());
        let copies = copies.map(|all| Vec::from_iter(all.into_iter().map(describe)).join(", "));
        finding("TensorRT", copies)?;
        finding("NCCL", diagnostics::nccl(&settings).map(describe).map_err(Into::into))?;
        finding("cuBLASLt", diagnostics::cublas().map(describe).map_err(Into::into))?;
        let driver = diagnostics::driver().map(|it| format!("for CUDA {}", describe(it)));
        finding("driver", driver.map_err(Into::into))?;

        let gpus = diagnostics::gpus().unwrap_or_default();
        print_gpus(&gpus)?;
        let machine = match gpus.is_empty() {
            true => Ok(Machine::host(self.ranks.unwrap_or(2))),
            false => Machine::gpus(self.ranks),
        };
        let verified = machine.and_then(|machine| verify(&machine, settings));
        let status = if verified.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
        finding("all-reduce", verified)?;
        Ok(status)
    }
}

/// An error's message has the remedy.
fn finding(topic: &str, outcome: Result<String>) -> Result<()> {
    let text = outcome.unwrap_or_else(|error| format!("PROBLEM: {error:#}"));
    print(format_args!("{topic:<11} {text}"))
}

/// Loading it also loads the TensorRT that it would register with.
fn load_library() -> Result<Installed> {
    let file = installation::library()?;
    // SAFETY: this is mdtrt's own library, and its function returns a static string.
    let version = unsafe {
        let library = Library::new(&file).context("cannot load the library; run `make build`")?;
        let version = library.get::<extern "C" fn() -> *const c_char>(b"mdtrt_version")?();
        library.into_raw();
        CStr::from_ptr(version).to_string_lossy().into_owned()
    };
    let own = env!("CARGO_PKG_VERSION");
    ensure!(
        version == own,
        "{} is {version}, but this command is {own}; reinstall",
        file.display()
    );
    Ok(Installed { version, file })
}

fn describe_python(python: Option<&Python>) -> Result<String> {
    match python {
        None => Ok("none with the package mdtrt was found".into()),
        Some(Python { program, failure: None, .. }) => Ok(program.display().to_string()),
        Some(Python { program, failure: Some(cause), .. }) => {
            bail!("{}: {cause}", program.display())
        }
    }
}

/// Each TensorRT among what Python loaded, and then each other one that the library found here.
fn tensorrt(mut files: Vec<PathBuf>) -> Result<Vec<Installed>> {
    files.extend(mapped_files());
    let stems = ["libnvinfer.so", "libnvinfer_lean.so", "libtensorrt_rtx.so"];
    let chosen = settings::tensorrt_path().and_then(|file| file.canonicalize().ok());
    let mut seen = BTreeSet::new();
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        (stems.iter().any(|stem| name.starts_with(stem)) || chosen.as_ref() == Some(file))
            && seen.insert(file.clone())
    });
    ensure!(
        !files.is_empty(),
        "none was found, which is fine if your program loads its own; otherwise add its folder to \
         LD_LIBRARY_PATH, or set {} to its library file",
        settings::TENSORRT
    );
    let describe = |file: &Path| {
        // SAFETY: TensorRT may be loaded at any time, and this is the function's signature there.
        let number = unsafe {
            let library = ManuallyDrop::new(Library::new(file)?);
            library.get::<extern "C" fn() -> i32>(b"getInferLibVersion")?()
        };
        let version = format!("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
        Ok(Installed { version, file: file.into() })
    };
    files.iter().map(|file| describe(file)).collect()
}

fn print_gpus(gpus: &[GpuInfo]) -> Result<()> {
    for (ordinal, GpuInfo { name, uuid, capability: [major, minor], .. }) in gpus.iter().enumerate()
    {
        let uuid = u128::from_be_bytes(*uuid);
        let text = format!("{name}, compute capability {major}.{minor}, UUID {uuid:032x}");
        finding(&format!("GPU {ordinal}"), Ok(text))?;
    }
    let row = |cells: Vec<String>| Ok(cells.iter().map(|cell| format!("{cell:<8}")).collect());
    if !gpus.is_empty() {
        finding("links", row((0..gpus.len()).map(|to| format!("to {to}")).collect()))?;
    }
    for (from, gpu) in gpus.iter().enumerate() {
        let name = |link: &Link| match link {
            Link::Itself => "-".into(),
            Link::NvLink => "NVLink".into(),
            Link::Pcie => "PCIe".into(),
            Link::None => "none".into(),
        };
        finding(&format!("  from {from}"), row(gpu.links.iter().map(name).collect()))?;
    }
    if gpus.iter().any(|gpu| gpu.links.contains(&Link::None)) {
        let remark = "some GPUs cannot reach each other's memory, so their groups use the shm \
                      transport, through host memory";
        finding("links", Ok(remark.into()))?;
    }
    Ok(())
}

fn verify(machine: &Machine, settings: Settings) -> Result<String> {
    let (collective, dtype) = (Collective::SUM, DataType::Fp32);
    let workload =
        Workload { collective, norm: None, dtype, hidden: 1, k: None, ranks: machine.ranks() };
    let mut ranks = Ranks::meet(machine, workload, settings)?;
    finding("transport", Ok(format!("{}, for {}", ranks.transport(), machine.summary())))?;
    // A small and a large one, which take different algorithms.
    let counts = [1000, 1_000_000];
    for count in counts {
        let wrong = ranks.measure(count)?.wrong_values;
        ensure!(
            wrong == 0,
            "{wrong} values were wrong; try another {}, turn off the IOMMU and PCIe ACS, and \
             report this",
            settings::TRANSPORT
        );
    }
    Ok(format!(
        "verified: sums of {} and of {} values are right on every rank",
        counts[0], counts[1]
    ))
}
