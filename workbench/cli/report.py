"""`workbench report`: any quantized folder beside its original."""

import argparse
from collections.abc import Iterator

import torch

from ..benchmarks.sheets import Sheet
from ..models import load, report
from ..models.checkpoints.companions import companions_of
from ..models.checkpoints.reader import located
from ..models.texts import tokenizer_of
from .model_card import CARD, base_model_of, figures_sheet, recipe_sheet
from .model_options import corpus_for, corpus_in, device_in


def _stored_bytes(source: str) -> int:
    return sum(each.stat().st_size for each in located(source, ["*.safetensors"]).glob("*.safetensors"))


def report_sheets(options: argparse.Namespace) -> Iterator[Sheet]:
    device, corpus = device_in(options), corpus_in(options)
    if not (source := options.original or base_model_of(located(options.folder, [CARD]))):
        raise ValueError(f"{options.folder} names no base_model in a {CARD}; give the original with --original")
    original = load(source, device=device, dtype=torch.float32 if device.type == "cpu" else None)
    model = load(options.folder, device=device, dtype=original.dtype)
    yield recipe_sheet(model, "Its formats")
    speakers = [each for each in (original, model) if companions_of(each.name_or_path).has_tokenizer]
    found = None
    if (given := corpus_for(model, corpus, bool(speakers))) is not None:
        tokenizer = None if options.inputs else tokenizer_of(speakers[0])
        sizes = {"windows": options.windows, "length": options.length}
        found = report(model, given, tokenizer=tokenizer, original=original, **sizes)
    yield figures_sheet([_stored_bytes(source), _stored_bytes(options.folder)], found)
