//! Which of a folder's files are the ranks'.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use mdtrt_plugins::LayerSpec;

use super::Engine;

const ENGINES: [&str; 3] = ["plan", "engine", "trt"];
pub(super) const ONNX: &str = "onnx";

pub(super) fn has_extension(file: &Path, wanted: &str) -> bool {
    file.extension().is_some_and(|it| it.eq_ignore_ascii_case(wanted))
}

pub(super) fn is_engine(file: &Path) -> bool {
    ENGINES.iter().any(|extension| has_extension(file, extension))
}

/// The engines, or else the ONNX files, in order of rank. Where some are named as our tools name
/// them, the rest are no rank's: the unsplit model, for one.
pub(super) fn ranks_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let list = || fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>();
    let mut files = list().with_context(|| format!("cannot read {}", folder.display()))?;
    // macOS adds a hidden file of the same extension to each one that it copies.
    let is_hidden =
        |file: &Path| file.file_name().is_some_and(|it| it.as_encoded_bytes()[0] == b'.');
    files.retain(|file| !is_hidden(file) && file.is_file());
    // So that rank2 comes before rank10.
    files.sort_by_cached_key(|file| (file.as_os_str().len(), file.clone()));
    for must_be_named in [true, false] {
        for extension in ENGINES.into_iter().chain([ONNX]) {
            let mut found = files.clone();
            found.retain(|it| has_extension(it, extension));
            found.retain(|it| !must_be_named || named_rank(it).is_some());
            if !found.is_empty() {
                return Ok(found);
            }
        }
    }
    bail!(
        "{} has no .{} or .{ONNX} file; name the ranks' files themselves",
        folder.display(),
        ENGINES.join(", .")
    );
}

/// Ranks open their files by name, so a name must be true, and none may be missing.
pub(super) fn problems(files: &[Engine]) -> Vec<String> {
    let (mut problems, mut present) = (Vec::new(), BTreeSet::new());
    for Engine { path, layers } in files {
        let (named, saved) = (named_rank(Path::new(path)), layers.iter().find_map(LayerSpec::rank));
        if let Some((_, saved)) = named.zip(saved).filter(|(named, saved)| named != saved) {
            problems.push(format!("{path} is the shard of rank {saved}; name it for that rank"));
        }
        present.extend(named.or(saved));
    }
    let first = files.iter().find_map(|file| file.layers.first());
    let serves_all = files.len() == 1 && first.is_some_and(|layer| layer.rank().is_none());
    let size = first.filter(|_| !serves_all && present.len() == files.len());
    let size = size.map_or(0, LayerSpec::world_size);
    problems.extend((0..size).find(|rank| !present.contains(rank)).map(|rank| {
        format!("the folder has no file for rank {rank} of world_size {size}; add it")
    }));
    problems
}

/// 3 for `rank3.plan`.
fn named_rank(file: &Path) -> Option<u32> {
    file.file_stem()?.to_str()?.strip_prefix("rank")?.parse().ok()
}
