//! Hashes the sources that decide what ranks send each other, so that unlike builds refuse to meet.

use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

fn main() {
    let mut files = Vec::new();
    for folder in ["src", "../kernels"] {
        println!("cargo::rerun-if-changed={folder}");
        add_sources(Path::new(folder), &mut files);
    }
    files.sort();
    let mut hash = Sha256::new();
    for file in files {
        // A checkout on Windows may end its lines otherwise.
        let text = fs::read_to_string(&file).expect("a source file is text");
        text.lines().for_each(|line| hash.update([line, "\n"].concat()));
    }
    println!("cargo::rustc-env=MDTRT_PROTOCOL={}", &format!("{:x}", hash.finalize())[..12]);
}

fn add_sources(folder: &Path, files: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(folder).expect("a folder of sources") {
        let path = entry.expect("a readable folder").path();
        if path.file_stem().is_some_and(|it| it == "tests") {
            continue;
        } else if path.is_dir() {
            add_sources(&path, files);
        } else if path.extension().is_some_and(|it| it == "rs" || it == "cu" || it == "cuh") {
            files.push(path);
        }
    }
}
