"""Telling one build's files from another's, so that a mixed folder never gives text."""

import hashlib
import json
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mdtrt._capi import interruptibly
from mdtrt._error import Error
from mdtrt._files import command_path
from mdtrt.llm._folder import MANIFEST, Manifest, rank_file, rank_file_names
from mdtrt.llm._models import DOMAIN, plugin_fields, read_graph

_REMEDY = "copy the whole of one build, or build into a new folder"


def digests(paths: Iterable[Path]) -> dict[str, str]:
    """Each file's SHA-256, by its name."""

    def side_by_side(files: list[Path]) -> dict[str, str]:
        with ThreadPoolExecutor(8) as pool:
            return dict(zip((it.name for it in files), pool.map(_digest, files), strict=True))

    return interruptibly(lambda: side_by_side(sorted(paths)))


def check_folder(folder: Path, manifest: Manifest) -> None:
    """Raises if a file belongs to another build or another rank, or has changed."""
    # Engines run without the ONNX models and the other way round, so the runner names those.
    optional = rank_file_names(manifest.ranks, engines=True)
    for name in sorted(manifest.files.keys() - optional):
        if not (folder / name).is_file():
            raise Error(f"{folder} has no {name}; {_REMEDY}")
    found = digests(folder / name for name in manifest.files if (folder / name).is_file())
    changed = [name for name, digest in found.items() if digest != manifest.files[name]]
    if strays := [name for name in changed if not name.endswith(".plan")]:
        raise Error(
            f"{folder} has files that are from another build than its {MANIFEST}, or were changed: "
            f"{', '.join(strays)}; {_REMEDY}"
        )
    # An engine may have been built again, for another GPU or TensorRT. Format 1 has no digests.
    for rank in range(manifest.ranks):
        for path in (rank_file(folder, rank, "onnx"), rank_file(folder, rank, "plan")):
            if path.is_file() and (path.name in changed or path.name not in found):
                _check_plugins(path, rank, manifest)


def _check_plugins(path: Path, rank: int, manifest: Manifest) -> None:
    if path.suffix == ".onnx":
        plugins = [plugin_fields(node) for node in read_graph(path).node if node.domain == DOMAIN]
    else:
        command = [command_path(), "inspect", "--json", str(path.resolve())]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise Error(f"`mdtrt inspect` rejects {path}: {result.stderr.strip()}")
        plugins = json.loads(result.stdout)["engines"][0]["collectives"]
    if {(it.get("model", 0), it.get("rank")) for it in plugins} != {(manifest.model_id, rank)}:
        raise Error(
            f"{path} is from another build than {MANIFEST}, another rank's, or damaged; {_REMEDY}"
        )


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
