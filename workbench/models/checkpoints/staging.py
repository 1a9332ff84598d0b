"""Replaces some of a folder's files in one step, by swapping the folder for a new one."""

import ctypes
import glob
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...core.files import keep_access, locked

AT_FDCWD, RENAME_EXCHANGE = -100, 2


def _exchanged(first: Path, second: Path) -> bool:
    """False on a file system that cannot, such as NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE) == 0


def _swap(stage: Path, folder: Path) -> None:
    if _exchanged(stage, folder):
        return
    aside = stage.with_suffix(".old")
    try:
        folder.rename(aside)
        stage.rename(folder)
    finally:
        if aside.exists():
            aside.rename(stage if folder.exists() else folder)


def _flush(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _link_kept_files(folder: Path, stage: Path, replaced: Collection[str]) -> None:
    """So that they are never absent. Folders, and files that cannot be linked, are moved after the swap."""
    for path in folder.iterdir():
        if path.name not in replaced:
            with suppress(OSError):
                os.link(path, stage / path.name, follow_symlinks=False)


def _empty_old(old: Path, folder: Path, replaced: Collection[str]) -> None:
    for path in old.iterdir():
        kept = folder / path.name
        if path.name in replaced or (os.path.lexists(kept) and os.path.samestat(path.lstat(), kept.lstat())):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        elif not os.path.lexists(kept):
            path.rename(kept)
    with suppress(OSError):  # it may hold a file whose name has been taken since
        old.rmdir()


def _clear_killed_saves(folder: Path, own_files: Callable[[Path], set[str]]) -> None:
    """One that was killed while writing holds only its own files. After that, it may hold the user's."""

    def left(suffix: str) -> list[Path]:
        return sorted(folder.parent.glob(f"{glob.escape(folder.name)}.{'[0-9a-f]' * 8}.{suffix}"))

    for path in left("writing"):
        shutil.rmtree(path)
    for path in (*left("old"), *left("saving")):
        if not folder.exists() and path.suffix == ".old":
            path.rename(folder)
        elif folder.exists():
            with suppress(FileExistsError):  # no whole save, so whose its files are is not known
                _empty_old(path, folder, own_files(path))


def check_swappable(folder: Path) -> None:
    if Path.cwd() == folder or os.path.ismount(folder):
        raise ValueError(f"{folder} is the working folder or a mount, and cannot be swapped; use a folder inside it")


@contextmanager
def staged(folder: Path, own_files: Callable[[Path], set[str]]) -> Iterator[tuple[Path, set[str]]]:
    """Gives an empty folder to fill, and the names that it replaces, which may be added to. All other files stay.

    `own_files` gives the names of an earlier save in a folder.
    """
    check_swappable(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        _clear_killed_saves(folder, own_files)
        replaced = own_files(folder)
        stage = folder.with_name(f"{folder.name}.{uuid.uuid4().hex[:8]}.writing")
        stage.mkdir()
        identity, ready = stage.stat(), stage.with_suffix(".saving")
        try:
            keep_access(folder, stage)
            yield stage, replaced
            for path in stage.iterdir():
                keep_access(folder / path.name, path)
            _flush(stage)
            if folder.exists():
                _link_kept_files(folder, stage, replaced)
                _swap(stage.rename(ready), folder)
            else:
                stage.rename(folder)
        finally:
            # An interrupt can come on either side of the swap, so ask which of the two folders this is.
            for path in filter(Path.exists, (stage, ready)):
                if os.path.samestat(path.stat(), identity):
                    shutil.rmtree(path)
                else:
                    _empty_old(path, folder, replaced)
