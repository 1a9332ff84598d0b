"""The README.md of a quantized folder, and the tables that it shares with the command's own output."""

import json
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path

from torch import nn

from ..benchmarks.sheets import Column, Sheet
from ..models import layers
from ..models.reports import Report

CARD = "README.md"
FIGURES = {
    "weights_mb": "Weights, MB",
    "peak_memory_mb": "Peak memory, MB",
    "perplexity": "Perplexity",
    "kl": "KL from the original, nats",
    "top_token_agreement": "Same top token",
    "top_agreement": "Same top class",
    "relative_error": "Relative error of the output",
    "pass_ms": "A pass, ms",
    "prefill_tokens_s": "Prefill by transformers, tokens/s",
    "decode_tokens_s": "Decoding by transformers, tokens/s",
    "decoder_tokens_s": "Decoding by wb.decoder, tokens/s",
}


def as_code(text: str) -> str:
    return f"`{' '.join(text.replace('`', ' ').split())}`"


def recipe_sheet(model: nn.Module, title: str) -> Sheet:
    table = layers(model)
    held = [attrgetter(name)(model) for name in table.layer]  # n and k are those of one expert, not of its stack
    table["weights"] = [getattr(each, "weight", each).shape.numel() for each in held]
    table.loc[table.skipped != "", "weight"] = "unquantized"
    totals = table.groupby(["weight", "x"], as_index=False).agg(layers=("layer", "size"), weights=("weights", "sum"))
    columns = [Column("weight", "Weight"), Column("x", "Input"), Column("layers", "Layers", "{}")]
    return Sheet(title, [*columns, Column("weights", "Weights", "{:,}")], totals.to_dict("records"))  # type: ignore[arg-type]


def figures_sheet(sizes: Sequence[int], report: Report | None) -> Sheet:
    """`sizes` are bytes, before and after."""
    found = {"weights_mb": [each / 1e6 for each in sizes]}
    found |= {str(name): row.tolist() for name, row in report.frame().iterrows()} if report else {}
    rows = [
        {"figure": name, "name": words, "original": found[name][0], "quantized": found[name][1]}
        for name, words in FIGURES.items()
        if name in found
    ]
    columns = [Column("name", "Figure"), *(Column(each, each.title(), "{:,.5g}") for each in ("original", "quantized"))]
    return Sheet(report.heading if report else "Size alone: quality and speed need --inputs", columns, rows)


def loaders_sheet(loaders: Mapping[str, str]) -> Sheet:
    rows = [{"loader": name, "verdict": f"no; {why}" if why else "yes"} for name, why in loaders.items()]
    return Sheet("It loads in", [Column("loader", "Loader"), Column("verdict", "Verdict")], rows)


def card_text(source: str, about: str, sheets: Sequence[Sheet], recipe: object) -> str:
    """A folder's path is the maker's own business, so the card gives only its name."""
    from huggingface_hub import ModelCardData

    is_local = (path := Path(source).expanduser()).is_dir()
    lineage = {} if is_local else {"base_model": source, "base_model_relation": "quantized"}
    data = ModelCardData(library_name="transformers", tags=["compressed-tensors"], **lineage)
    listed = json.dumps(recipe, indent=1)
    parts = [
        f"---\n{data.to_yaml()}\n---",
        f"# {as_code(path.resolve().name if is_local else source)}, quantized",
        about,
        *(sheet.markdown() for sheet in sheets),
        f"<details><summary>The recipe, for wb.convert</summary>\n\n```json\n{listed}\n```\n\n</details>",
    ]
    return "\n\n".join(parts) + "\n"


def base_model_of(folder: Path) -> str | None:
    from huggingface_hub import ModelCard

    if not (folder / CARD).is_file():
        return None
    base = ModelCard.load(folder / CARD, ignore_metadata_errors=True).data.get("base_model")
    base = base[0] if isinstance(base, list) and len(base) == 1 else base
    return base if isinstance(base, str) else None
