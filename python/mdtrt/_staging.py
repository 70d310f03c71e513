"""Writing files so that they appear whole or not at all, and nothing of the user's is lost."""

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mdtrt._error import Error
from mdtrt._signals import uninterrupted, unwind_before_dying

STAGE = ".mdtrt-building"  # Only a build that was killed leaves it behind.
RECORD = ".mdtrt-files"  # The size and checksum of each file that we wrote into the folder.


@dataclasses.dataclass(frozen=True)
class Stage:
    """Where to write a folder's new files, and the names in the folder that are the user's."""

    path: Path
    users_files: frozenset[str]


def is_stream(path: Path) -> bool:
    """Whether `path` is a FIFO or a device, which is written into and never replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


@contextlib.contextmanager
def staged_files(destinations: Sequence[Path]) -> Iterator[list[Path]]:
    """Gives a temporary path for each file that the user named. List a file after those it needs.

    If the block succeeds, they all take their places. A link is followed, a file that is replaced
    keeps its permissions, and a FIFO or a device receives the bytes.
    """
    targets = [path if is_stream(path) else writable_file(path) for path in destinations]
    with unwind_before_dying(), contextlib.ExitStack() as clean_up:
        paths = []
        for target in targets:
            with uninterrupted():
                beside = None if is_stream(target) else target.parent
                folder = Path(tempfile.mkdtemp(prefix=".mdtrt-", dir=beside))
                clean_up.callback(_remove_tree, folder)
            paths.append(folder / target.name)
        yield paths
        moves = dict(zip(targets, paths, strict=True))
        for target in filter(is_stream, targets):
            with moves.pop(target).open("rb") as source, target.open("wb") as stream:
                shutil.copyfileobj(source, stream)
        for target, path in moves.items():
            _prepare(path, target)
        _swap(
            [(target, path.with_name(f"{path.name}.old")) for target, path in moves.items()], moves
        )


@contextlib.contextmanager
def staged_folder(
    folder: Path, names: Sequence[str], *, unrecorded: Iterable[str] = ()
) -> Iterator[Stage]:
    """Gives a place to write files, which replace our earlier ones if the block succeeds.

    A file is ours if we wrote it and it has not changed since. All others stay, and one that is in
    the way is an error: before the block for `names`, and after it for whatever else it wrote.
    The last of `names` goes first and comes last, so it can mark the folder as finished.
    `unrecorded` names the files that are ours if the folder has no record, as in format 1.
    """
    with unwind_before_dying(), _made(folder), _locked(folder):
        record = _read_record(folder, unrecorded)
        ours = _unchanged(folder, record)
        users = _names(folder) - {*ours, STAGE, RECORD}
        _check_free(folder, names, ours)
        root = folder / STAGE
        _remove_tree(root)
        try:
            for place in (root / "new", root / "old"):
                place.mkdir(parents=True)
            yield Stage(root / "new", users)
            _publish(folder, record, names[-1] if names else None)
        finally:
            _remove_tree(root)


def _publish(folder: Path, record: dict[str, list[str]], last: str | None) -> None:
    new, old = folder / STAGE / "new", folder / STAGE / "old"
    written = {name: [_fingerprint(new / name)] for name in _names(new)}
    ours = _unchanged(folder, record)  # Again, since a build takes long.
    for name in _unchanged(folder, written).keys() - ours.keys():
        del written[name]  # The user has this very file, and it stays theirs.
    _check_free(folder, written, ours)
    for name in written:
        _prepare(new / name, folder / name)

    def in_order(names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: (name == last, name))

    with uninterrupted():
        # Should we be killed halfway, the next build must know the files of both builds.
        _write_record(folder, {n: ours.get(n, []) + written.get(n, []) for n in {*ours, *written}})
        _swap(
            [(folder / name, old / name) for name in in_order(ours)],
            {folder / name: new / name for name in in_order(written)},
        )
        _write_record(folder, written)


def _swap(set_aside: list[tuple[Path, Path]], moves: dict[Path, Path]) -> None:
    """All old files go before any new one comes, so that an old model never meets new weights."""
    if len(moves) == 1 and [old for old, _ in set_aside] == list(moves):
        set_aside = []  # One rename does it, and the file is never missing.
    steps = [(old, aside) for old, aside in reversed(set_aside) if old.exists()]
    steps += [(path, target) for target, path in moves.items()]
    with uninterrupted(), contextlib.ExitStack() as undo:
        for source, target in steps:
            source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()


def _prepare(path: Path, target: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
    if target.exists():
        status = target.stat()
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(PermissionError):  # Only root may give a file away.
                os.chown(path, *owner)
        path.chmod(stat.S_IMODE(status.st_mode))


def writable_file(path: Path) -> Path:
    """The file that `path` leads to, if we may replace or make it."""
    target = Path(os.path.realpath(path))
    if target.is_dir() or target.is_symlink() or not target.parent.is_dir():
        raise Error(f"cannot write {path}: name a file in a folder that exists")
    for place in filter(Path.exists, (target, target.parent)):
        _check_writable(place)
    return target


def _check_writable(path: Path) -> None:
    if not os.access(path, os.W_OK):
        raise Error(f"{path} is read-only; make it writable, or write somewhere else")


def _check_free(folder: Path, names: Iterable[str], ours: dict[str, list[str]]) -> None:
    if taken := sorted(n for n in names if n not in ours and os.path.lexists(folder / n)):
        raise Error(
            f"{folder} holds files that mdtrt did not write, or that have changed since: "
            f"{', '.join(taken)}; move them away, or choose another folder"
        )
    for name in ours:
        _check_writable(folder / name)


def _unchanged(folder: Path, record: dict[str, list[str]]) -> dict[str, list[str]]:
    files = (name for name in _names(folder) if name in record and _is_plain(folder / name))
    return {name: [now] for name in files if (now := _fingerprint(folder / name)) in record[name]}


def _names(folder: Path) -> frozenset[str]:
    return frozenset(path.name for path in folder.iterdir())


def _is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _fingerprint(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
        return f"{file.tell()}:{checksum:08x}"


def _read_record(folder: Path, unrecorded: Iterable[str]) -> dict[str, list[str]]:
    path = folder / RECORD
    if not os.path.lexists(path):
        return {n: [_fingerprint(folder / n)] for n in unrecorded if _is_plain(folder / n)}
    try:
        if not path.is_file():
            raise ValueError("it is not a file")
        return {name: list(found) for name, found in json.loads(path.read_bytes()).items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise Error(f"{path} is damaged ({error}); choose another folder") from error


def _write_record(folder: Path, record: dict[str, list[str]]) -> None:
    path = folder / STAGE / RECORD
    path.write_text(json.dumps(record, sort_keys=True) + "\n")
    _prepare(path, folder / RECORD)
    path.replace(folder / RECORD)


@contextlib.contextmanager
def _made(folder: Path) -> Iterator[None]:
    """Makes the folder and its parents, and takes them back if the block fails."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise Error(f"{folder} is a file; name a folder")
    missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _check_writable(folder)
        yield
    except BaseException:
        for path in missing:
            with contextlib.suppress(OSError):  # Someone else has put a file there.
                path.rmdir()
        raise


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"another build is writing to {folder}") from None
        yield
    finally:
        os.close(descriptor)


def _remove_tree(path: Path) -> None:
    with uninterrupted():
        shutil.rmtree(path, ignore_errors=True)
