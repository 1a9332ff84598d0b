"""`workbench quantize`: from a model's name to a folder that can be handed on."""

import argparse
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..backends.torch_private import tree_leaves
from ..benchmarks.sheets import Sheet
from ..formats import parse
from ..models import load, plan, report, save
from ..models.calibration import Batch, batches_of, device_of
from ..models.checkpoints.companions import Companions, companions_of
from ..models.checkpoints.saver import check_folder, check_formats, loaders_of
from ..models.conversion import aims_of, all_sites, apply_recipe, held_in
from ..models.generation import generate, model_bytes
from ..models.methods.aims import Aim
from ..models.methods.composition import Methods, methods_of
from ..models.methods.folds import snapshot
from ..models.methods.journal import JournalOnDisk
from ..models.planner import PLANNED_WINDOWS, USUAL_FORMATS, check_budget, options_of
from ..models.recipes import Formats, entries_of
from ..models.texts import held_out, is_causal
from ..tuning import tune
from ..workloads import Workload
from ..workloads.recorder import record_shapes
from .model_card import CARD, as_code, card_text, figures_sheet, loaders_sheet, recipe_sheet
from .model_options import USUAL_FORMAT, corpus_for, corpus_in, device_in

ROOM = 1.5  # times the weights' bytes, that a card must have free to hold the whole model
PROMPT_TOKENS = 128


class _Job(NamedTuple):
    formats: list[Formats]  # one, or those that a plan may mix
    budget: dict[str, float]  # empty if there is no plan
    methods: Methods
    is_calibrated: bool


def _job(options: argparse.Namespace, has_corpus: bool) -> _Job:
    budget = {name: each for name in ("bits", "max_kl") if (each := getattr(options, name)) is not None}
    if options.formats and not budget:
        raise ValueError("--formats goes with --bits or --max-kl; for one format, use --format")
    given = options.formats or ",".join(USUAL_FORMATS) if budget else options.format or USUAL_FORMAT
    if len(formats := options_of(entries_of(given))) > 1 and not budget:
        raise ValueError(f"--format is {given!r}; it takes one. To mix several, use --formats with --bits or --max-kl")
    if budget:
        check_budget(options.bits, options.max_kl, formats)
    names = [each.strip() for each in (options.method or ("gptq" if has_corpus else "rtn")).split(",")]
    methods = methods_of(names, aims := [Aim(each.weight, each.x) for each in formats])
    wants_it = any(each.needs_calibration or (has_corpus and each.uses_calibration) for each in methods.all())
    return _Job(formats, budget, methods, wants_it or any(each.has_static_scale for each in aims))


def _say(step: str) -> None:
    print(step, file=sys.stderr, flush=True)


def _placed(model: Any, device: torch.device) -> torch.device | None:
    """Gives the device that its blocks must visit, if it cannot hold them all."""
    if device.type == "cpu":
        model.float()  # most multiply 16-bit numbers many times more slowly
    elif ROOM * model_bytes(model) > torch.cuda.mem_get_info(device)[0]:
        return device
    model.to(device)
    return None


def _check(model: Any, job: _Job) -> None:
    """What would otherwise fail after the long work."""
    if held_in(model):
        raise ValueError(f"{model.name_or_path} is already quantized; give its original")
    for formats in job.formats:
        check_formats({name: model.get_submodule(name) for name in aims_of(all_sites(model), formats.spec)}, formats)
    go_back = snapshot(model)
    try:
        with torch.no_grad():
            for rotation in job.methods.rotations if job.budget else ():
                rotation.fold_into(model)
    finally:
        go_back()


def _recipe(model: Any, job: _Job, batches: Sequence[Batch], journal: JournalOnDisk) -> Any:
    """A plan rests on times, so a run that resumes could not find the same one again."""
    if not job.budget:
        return job.formats[0].spec
    if (recipe := journal.get("recipe")) is None:
        found = plan(model, batches[:PLANNED_WINDOWS], formats=[each.spec for each in job.formats], **job.budget)  # type: ignore[arg-type]
        if not any((recipe := found.recipe).values()):
            raise RuntimeError(f"the plan converts nothing, since no format is both faster and within it: {found}")
        journal.put("recipe", recipe)
    return recipe


def _cast(model: Any, dtypes: Mapping[str, torch.dtype], usual: torch.dtype) -> None:
    """Not `model.to`, which would round the rotary frequencies too."""
    for name, each in model.named_parameters():
        each.data = each.data.to(dtypes.get(name, usual))


def _round_as_stored(model: Any, dtypes: Mapping[str, torch.dtype], stored: torch.dtype) -> None:
    """So that what is measured is what is saved."""
    working = {name: each.dtype for name, each in model.named_parameters()}
    _cast(model, dtypes, stored)
    _cast(model, working, stored)
    for layer in held_in(model):
        layer.scales = layer.scales.to(parse(layer.format).scale_dtype(stored))


def _tune(model: Any, held: Any, seconds: float) -> None:
    first = batches_of(model, held[:1])[0]
    with torch.no_grad(), record_shapes() as seen:
        if is_causal(model) and isinstance(held, torch.Tensor):
            generate(model, first.args[0][:, : min(PROMPT_TOKENS, held.shape[1] // 2)], 2)
        else:
            first.run(model)
    tune(Workload(each for each in seen if parse(each.weight).quantized), seconds)


def _about(options: argparse.Namespace, job: _Job, count: int, is_judged: bool) -> str:
    given = options.text or options.inputs
    corpus = as_code(given.name) if given else "Python's own reference"
    goal = "".join(f", to a plan with {name} = {each}" for name, each in job.budget.items())
    fitted = f" It was calibrated on {count} batches of {corpus}." if job.is_calibrated or job.budget else ""
    judged = f" The figures are measured on a part of {corpus} that nothing was fitted to." * is_judged
    return f"Made by `workbench quantize`, with the methods {job.methods.name}{goal}.{fitted}{judged}"


def quantize_sheets(options: argparse.Namespace) -> Iterator[Sheet]:
    device, corpus = device_in(options), corpus_in(options)
    job = _job(options, corpus is not None)
    check_folder(options.out)
    _say(f"Loading {options.model}")
    model, companions = load(options.model), companions_of(options.model)
    stored, dtypes = model.dtype, {name: each.dtype for name, each in model.named_parameters()}
    before, visited = model_bytes(model), _placed(model, device)
    _check(model, job)
    is_fitted = job.is_calibrated or bool(job.budget)
    given = corpus_for(model, corpus, companions.has_tokenizer, is_fitted)
    fitted, held = (None, None) if given is None else held_out(model, given, None, options.windows, options.length)
    batches = batches_of(model, fitted) if is_fitted else []
    inputs = [each for each in tree_leaves(batches) if isinstance(each, torch.Tensor)]
    journal = JournalOnDisk([*model.parameters(), *inputs], (job, model.config.to_diff_dict(), str(device_of(model))))
    if any(journal.folder.iterdir()):
        _say("Resuming an earlier run")
    recipe = _recipe(model, job, batches, journal)
    _say(f"Quantizing by {job.methods.name}")
    apply_recipe(model, recipe, job.methods.all(), batches * job.is_calibrated, visited, journal)
    _round_as_stored(model, dtypes, stored)
    if held is not None and options.tune:
        _say("Tuning")
        _tune(model, held, options.tune)
    _say("Measuring")
    found = None if held is None else report(model, held)
    _cast(model, dtypes, stored)
    sheets = [recipe_sheet(model, "Its formats"), figures_sheet([before, model_bytes(model)], found)]
    sheets.append(loaders_sheet(loaders_of(model)))
    card = card_text(options.model, _about(options, job, len(batches), held is not None), sheets, recipe)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* cannot load this folder")  # the last table says so
        save(model, options.out, Companions(companions.files, {CARD: card}))
    journal.discard()
    _say(f"Saved in {options.out}")
    yield from sheets
