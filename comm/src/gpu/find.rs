//! Finding NVIDIA's libraries, and their functions.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use crate::process::{mapped_files, site_packages_of};

/// Declares a table of functions that are looked up by name.
macro_rules! functions {
    ($table:ident: $($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        /// Named and typed as in the library's header.
        #[allow(non_snake_case)]
        pub(super) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            /// # Safety
            /// `library` must be the one that is meant, and stay loaded.
            unsafe fn of(library: &libloading::os::unix::Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the caller's promise.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
            }
        }
    };
}
pub(super) use functions;

static PYTHON_PATHS: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Looks for wheels beside these paths too, as a Python that had loaded them would. Call it once.
pub fn search_beside(paths: Vec<PathBuf>) {
    let _ = PYTHON_PATHS.set(paths);
}

/// The copies of `soname` that pip has installed beside a file of this process, or in its Python
/// environment. `package` is their wheel's folder, such as `nccl`.
pub(super) fn wheels(package: &str, soname: &str) -> Vec<PathBuf> {
    // NVIDIA's wheels keep a folder for each library, or one for each major version of CUDA.
    let files = [package, "cu13"].map(|folder| format!("nvidia/{folder}/lib/{soname}"));
    // Asking Python itself would need its lock, which a thread in `enqueue` does not hold.
    let mapped = [PYTHON_PATHS.get().cloned().unwrap_or_default(), mapped_files()].concat();
    let program = env::current_exe().ok().and_then(|file| Some(file.parent()?.parent()?.into()));
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].map(|name| env::var_os(name).map(PathBuf::from));
    let prefixes = [program].into_iter().chain(active).flatten();
    wheels_among(&files, &mapped, prefixes)
}

fn wheels_among(
    files: &[String],
    mapped: &[PathBuf],
    prefixes: impl Iterator<Item = PathBuf>,
) -> Vec<PathBuf> {
    let beside = mapped.iter().filter_map(|file| site_packages_of(file).map(Path::to_owned));
    let libraries = prefixes.filter(|prefix| prefix.is_absolute()).map(|prefix| prefix.join("lib"));
    let pythons = libraries.flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());

    let mut found = Vec::new();
    for packages in beside.chain(pythons.map(|python| python.join("site-packages"))) {
        for file in files.iter().map(|file| packages.join(file)) {
            if !found.contains(&file) && file.is_file() {
                found.push(file);
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    const SONAME: &str = "libnccl.so.2";

    #[test]
    fn wheels_beside_loaded_files_come_before_those_of_the_environment() {
        let root = tempfile::tempdir().unwrap();
        let install = |folder: &str| {
            let folder = root.path().join(folder);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join(SONAME), "").unwrap();
            folder.join(SONAME)
        };
        let beside = install("my python/dist-packages/nvidia/cu13/lib");
        let active = install("venv/lib/python3.12/site-packages/nvidia/nccl/lib");
        install("unused/site-packages/nvidia/nccl/lib");
        let module = root.path().join("my python/dist-packages/numpy/core.so");
        let mapped = [module.clone(), module];
        let prefixes = ["missing", "venv"].map(|prefix| root.path().join(prefix));
        let files = ["nccl", "cu13"].map(|folder| format!("nvidia/{folder}/lib/{SONAME}"));
        assert_eq!(wheels_among(&files, &mapped, prefixes.into_iter()), [beside, active]);
    }
}
