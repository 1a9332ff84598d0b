"""The options of `workbench quantize` and `workbench report`, and what both do with them."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..core.errors import naming
from ..core.machine import check_device
from ..models.checkpoints.tensor_files import TensorFiles
from ..models.planner import USUAL_FORMATS
from ..models.texts import LENGTH, WINDOWS, read_text, takes_text, usual_text

USUAL_FORMAT = "int4/g128"


def _positive(kind: type, least: float) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (found := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text!r} must be {least} or more")
        return found

    return number


def _add_shared(parser: argparse.ArgumentParser) -> None:
    given = parser.add_mutually_exclusive_group()
    given.add_argument("--text", type=Path, metavar="FILE", help="plain text. Default: Python's own reference")
    about = "for a model that takes no text: its arguments by name in a .safetensors file, one sample in each row"
    given.add_argument("--inputs", type=Path, metavar="FILE", help=about)
    parser.add_argument("--length", type=_positive(int, 2), default=LENGTH, help="of a window. Default: %(default)s")
    parser.add_argument("--device", help="cpu, cuda or cuda:N. Default: the GPU, if there is one")


def add_quantize_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder, or a name on Hugging Face")
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER")
    goal = parser.add_mutually_exclusive_group()
    goal.add_argument("--format", help=f"the weights', or a pair as 'int8/row*int8/row'. Default: {USUAL_FORMAT}")
    goal.add_argument("--bits", type=float, help="plan the most faithful mix of --formats within this mean")
    goal.add_argument("--max-kl", type=float, metavar="KL", help="plan the fastest mix of --formats within this loss")
    parser.add_argument("--formats", help=f"those that a plan may mix. Default: {','.join(USUAL_FORMATS)}")
    about = "any of rotate, awq, smooth, and one of rtn, clip, gptq, with commas; or best"
    parser.add_argument("--method", help=f"{about}. Default: gptq with --text or --inputs, and else rtn")
    _add_shared(parser)
    about = "of the calibration, at most. Default: %(default)s"
    parser.add_argument("--windows", type=_positive(int, 1), default=WINDOWS, help=about)
    about = "for tuning the model's kernels here; 0 for none. Default: %(default)s"
    parser.add_argument("--tune", type=_positive(float, 0), default=20, metavar="SECONDS", help=about)


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a quantized model, ours or another tool's: a folder, or a name on Hugging Face")
    parser.add_argument("--original", metavar="MODEL", help="default: the base_model of the folder's README.md")
    _add_shared(parser)
    parser.add_argument("--windows", type=_positive(int, 1), default=4, help="of the text. Default: %(default)s")


def device_in(options: argparse.Namespace) -> torch.device:
    return check_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def corpus_in(options: argparse.Namespace) -> str | list[dict[str, torch.Tensor]] | None:
    if options.inputs:
        with naming(options.inputs):
            files = TensorFiles(options.inputs.expanduser())
            tensors = {name: files.take(name) for name in list(files.remaining)}
            if len(counts := {len(each) if each.dim() else 0 for each in tensors.values()}) != 1 or 0 in counts:
                raise ValueError("its tensors must all have one row for each sample")
        return [{name: each[row, None] for name, each in tensors.items()} for row in range(counts.pop())]
    if options.text and not (text := read_text(options.text)).strip():
        raise ValueError(f"{options.text} is empty; it must hold text")
    return text if options.text else None


def corpus_for(model: Any, corpus: Any, has_tokenizer: bool, is_needed: bool = False) -> Any:
    """Text, or inputs with floats as the model holds them. None if there is nothing that it could run on."""
    if isinstance(corpus, list):
        return [{k: v.to(model.dtype) if v.is_floating_point() else v for k, v in each.items()} for each in corpus]
    if takes_text(model) and has_tokenizer:
        return usual_text() if corpus is None else [corpus]  # in a list, it cannot pass for a file's name
    if is_needed or corpus is not None:
        why = "has no tokenizer" if takes_text(model) else "takes no text"
        raise ValueError(f"{model.name_or_path} {why}; give its {model.main_input_name} with --inputs")
    return None
