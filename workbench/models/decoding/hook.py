"""wb.generate, for transformers' `custom_generate`."""

import inspect
import math
from typing import Any

import torch

from ...core.problem import check_one_of
from ...ops.cached_attention import CACHES
from .decoder import decoder
from .requests import ending

LENGTH_STEP = 256  # calls of about one length share their plans
WARPERS = {"TemperatureLogitsWarper": "temperature", "TopKLogitsWarper": "top_k", "TopPLogitsWarper": "top_p"}
# Each with the values that change nothing.
NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "repetition_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("penalty_alpha", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("return_dict_in_generate", "dola_layers", "use_mtp", "renormalize_logits"), (False,)),
    **dict.fromkeys(("constraints", "force_words_ids", "bad_words_ids", "sequence_bias", "stop_strings"), ([],)),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), ([],)),
    **dict.fromkeys(("prompt_lookup_num_tokens", "assistant_early_exit", "max_time", "watermarking_config"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), ()),
    "cache_implementation": ("dynamic", "static", "dynamic_full"),
}
NOT_SAMPLED_BY = {"typical_p": (1,), "min_p": (0,), "epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": ()}
OPTION_OF = {"MinLengthLogitsProcessor": "min_length or min_new_tokens"}
THEIR_CACHE = ("past_key_values", "cache")  # by the release of transformers
HARMLESS = ("attention_mask", "position_ids", "use_cache", "logits_to_keep", *THEIR_CACHE)


def _refuse(what: str) -> None:
    raise ValueError(f"wb.generate does not implement {what}; leave it out or turn it off, or use transformers' own")


def _is_idle(processor: Any, prompt: int) -> bool:
    """transformers also makes some for an option that is off."""
    name = type(processor).__name__
    if name in ("SuppressTokensLogitsProcessor", "SuppressTokensAtBeginLogitsProcessor"):
        return not len(getattr(processor, "suppress_tokens" if "Begin" not in name else "begin_suppress_tokens"))
    if name == "MinPLogitsWarper":
        return not processor.min_p
    return name == "MinLengthLogitsProcessor" and processor.min_length <= prompt


def _sampling(config: Any, processors: Any, prompt: int) -> dict[str, Any]:
    for name, neutral in (NOT_IMPLEMENTED | (NOT_SAMPLED_BY if config.do_sample else {})).items():
        if (value := getattr(config, name, None)) is not None and value not in neutral:
            _refuse(f"{name}={value!r}")
    found, left = {"temperature": 1.0}, list(WARPERS)
    for each in (each for each in processors if not _is_idle(each, prompt)):
        name = type(each).__name__
        usual = getattr(each, "min_tokens_to_keep", 1) == 1 and getattr(each, "filter_value", -math.inf) == -math.inf
        if name not in left or not usual:
            _refuse(OPTION_OF.get(name, f"this {name}"))
        del left[: left.index(name) + 1]  # their order matters
        found[WARPERS[name]] = getattr(each, WARPERS[name])
    return found if config.do_sample else {}


def _limits(criteria: Any) -> tuple[int, list[int]]:
    """The longest text, and the ids that end one."""
    for each in criteria:
        if type(each).__name__ not in ("MaxLengthCriteria", "EosTokenCriteria"):
            _refuse(f"the stopping criterion {type(each).__name__}")
    ends = [
        token for each in criteria if hasattr(each, "eos_token_id") for token in each.eos_token_id.flatten().tolist()
    ]
    return min(each.max_length for each in criteria if hasattr(each, "max_length")), ends


def _check_inputs(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if name not in HARMLESS and value is not None and value is not False:
            _refuse(name)
    if any(getattr(given.get(name), "_is_user_defined", False) for name in THEIR_CACHE):
        _refuse("a cache that is passed in, as past_key_values or cache")
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    if positions is not None:
        kept = torch.ones_like(positions) if mask is None else mask.long()
        if ((positions - (kept.cumsum(1) - 1)) * kept).any():
            _refuse("position_ids that do not count the tokens")


class _AfterPrompt:
    """transformers has already given the streamer the prompt."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer

    def put(self, ids: torch.Tensor) -> None:
        if ids.dim() == 1:
            self._streamer.put(ids)

    def end(self) -> None:
        pass


def _caller(model: Any) -> dict[str, Any] | None:
    """The variables of the `model.generate` that led here, if one did."""
    frame = inspect.currentframe()
    while frame is not None:
        is_theirs = frame.f_code.co_name == "generate" and frame.f_globals.get("__name__", "").startswith(
            "transformers."
        )
        if is_theirs and frame.f_locals.get("self") is model and callable(frame.f_locals.get("custom_generate")):
            return dict(frame.f_locals)
        frame = frame.f_back
    return None


def generate(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any = None,
    stopping_criteria: Any = None,
    generation_config: Any = None,
    *,
    seed: int | None = None,
    cache_format: str | None = None,
    **model_kwargs: Any,
) -> torch.Tensor:
    """For `model.generate(**inputs, custom_generate=wb.generate)`: generates with a `wb.decoder`.

    `seed` and `cache_format`, which is the decoder's `cache`, may be given to `model.generate` too. An option that
    the decoder lacks is refused by name.
    transformers itself supplies `logits_processor`, `stopping_criteria` and `generation_config`.
    """
    if (caller := _caller(model)) is None:
        given = {"logits_processor": logits_processor, "stopping_criteria": stopping_criteria}
        options = {"seed": seed, "cache_format": cache_format, **given, **model_kwargs}
        return model.generate(input_ids, generation_config, custom_generate=generate, **options)
    # transformers keeps these two from a custom function, and a streamer's reader would then wait for ever.
    streamer, assistant = map(caller.get, ("streamer", "assistant_model"))
    with ending(streamer):
        if assistant is not None:
            _refuse("assistant_model")
        check_one_of("cache_format", cache_format, CACHES)
        _check_inputs(model_kwargs)
        sampling = _sampling(generation_config, logits_processor, input_ids.shape[1])
        longest, ends = _limits(stopping_criteria)
        length = longest + -longest % LENGTH_STEP
        return decoder(model, batch=len(input_ids), length=length, cache=cache_format).generate(
            input_ids,
            longest - input_ids.shape[1],
            attention_mask=model_kwargs.get("attention_mask"),
            seed=seed,
            eos_token_id=ends,
            pad_token_id=generation_config.pad_token_id,
            streamer=None if streamer is None else _AfterPrompt(streamer),
            **sampling,
        )
