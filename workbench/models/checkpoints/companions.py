"""The files beside the weights: which an earlier save wrote, and which are the user's own."""

import hashlib
import itertools
import os
import shutil
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import own_record
from .own_record import CONV1D_CODES
from .reader import located
from .settings import CONFIG, GENERATION_CONFIG, SIDE_FILES, section
from .tensor_files import INDEX, TensorFiles, entry_point

SINGLE_FILES = (CONFIG, GENERATION_CONFIG, CONV1D_CODES)
# transformers would read these along with a new tokenizer's files.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *(
        "chat_template.jinja",
        "chat_template.json",
        "additional_chat_templates",
        "vocab.json",
        "vocab.txt",
        "merges.txt",
    ),
)


OTHER_FILES = ("*processor_config.json", "*spiece.model", "sentencepiece*.model", "normalizer.json", "LICENSE*")


class Companions(NamedTuple):
    """Stands for a tokenizer or a processor. A copy of its files needs none of the packages that it would."""

    files: Sequence[Path]
    texts: Mapping[str, str] = {}  # more files, by name

    @property
    def has_tokenizer(self) -> bool:
        return any(path.name in TOKENIZER_FILES for path in self.files)

    def save_pretrained(self, folder: Path) -> None:
        for path in self.files:
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / path.name)
        for name, text in self.texts.items():
            (folder / name).write_text(text, encoding="utf-8")


def companions_of(source: str) -> Companions:
    folder = located(source, patterns := [*TOKENIZER_FILES, *OTHER_FILES, "additional_chat_templates/*"])
    return Companions(sorted({path for pattern in patterns[:-1] for path in folder.glob(pattern)}))


def digest(path: Path) -> str:
    """Of a file, or of all in a folder."""
    files = sorted(each for each in (path, *path.rglob("*")) if each.is_file())
    return hashlib.sha256(b"".join(each.name.encode() + each.read_bytes() for each in files)).hexdigest()[:32]


class EarlierSave(NamedTuple):
    checkpoint: set[str]  # its weights and configs
    companions: set[str]  # the other files that it wrote, and that no one has changed since

    @property
    def names(self) -> set[str]:
        return self.checkpoint | self.companions


def earlier_save(folder: Path) -> EarlierSave:
    """Any other checkpoint is refused, since it may be the only copy of the original model."""
    if not folder.exists():
        return EarlierSave(set(), set())
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; it must be a folder, or not exist")
    own, trouble = set[str](), "wb.save did not write it"
    written: Mapping[str, Any] = {}
    if weights := [path.name for path in folder.glob("model*.safetensors")]:
        try:
            files = TensorFiles(entry_point(folder))
            if record := own_record.read_record(files):
                own, written = {*files.names, *SINGLE_FILES}, section(record, "files")
        except ValueError as error:
            trouble = str(error)
    for name in (*weights, INDEX, *SINGLE_FILES, *SIDE_FILES):
        if name not in own and os.path.lexists(folder / name):
            raise FileExistsError(f"{folder} already has {name}, and {trouble}; save to another folder, or remove it")
    return EarlierSave(
        own, {path.name for path in folder.iterdir() if path.name in written and written[path.name] == digest(path)}
    )


def copy(source: Path, target: Path) -> None:
    (shutil.copytree if source.is_dir() else shutil.copy2)(source, target)


def write_tokenizer(tokenizer: Any, folder: Path, stage: Path, earlier: EarlierSave) -> tuple[set[str], set[str]]:
    """Gives the names that it wrote, and those that must leave the folder. The user's own are kept as `<name>.bak`."""
    before = set(os.listdir(stage))
    tokenizer.save_pretrained(stage)
    written = set(os.listdir(stage)) - before
    in_the_way = {name for name in (*written, *TOKENIZER_FILES) if (folder / name).exists()} - earlier.names
    for name in sorted(in_the_way):
        if name not in written or digest(folder / name) != digest(stage / name):
            spares = (f"{name}.bak{place or ''}" for place in itertools.count())
            spare = next(each for each in spares if not os.path.lexists(folder / each))
            copy(folder / name, stage / spare)
            warnings.warn(f"{folder / name} belongs to another model, and is kept as {spare}", stacklevel=4)
    return written, in_the_way
