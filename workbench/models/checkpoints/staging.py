"""Replaces some of a folder's files in one step, by swapping the folder for a new one."""

import ctypes
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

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
    for path in (*folder.iterdir(), folder):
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
            path.unlink()
        else:
            path.rename(kept)
    old.rmdir()


@contextmanager
def staged(folder: Path, replaced: Collection[str]) -> Iterator[Path]:
    """Gives an empty folder to fill. On success its files take the place of `replaced`, and all others stay."""
    if Path.cwd() == folder or os.path.ismount(folder):
        raise ValueError(f"{folder} is the working folder or a mount, and cannot be swapped; use a folder inside it")
    stage = folder.with_name(f"{folder.name}.{uuid.uuid4().hex[:8]}.saving")
    stage.mkdir(parents=True)
    identity = stage.stat()
    try:
        if existed := folder.exists():
            shutil.copymode(folder, stage)
        yield stage
        _flush(stage)
        if existed:
            _link_kept_files(folder, stage, replaced)
            _swap(stage, folder)
        else:
            stage.rename(folder)
    finally:
        # An interrupt can come on either side of the swap, so ask which of the two folders this is.
        if stage.exists() and os.path.samestat(stage.stat(), identity):
            shutil.rmtree(stage)
        elif stage.exists():
            _empty_old(stage, folder, replaced)
