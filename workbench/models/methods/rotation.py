"""Rotates the residual stream, and each head's values, so that no channel stands out. QuaRot's R1 and R2."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...workloads.experts import experts_in
from ..calibration import Batch, batches_of, input_of
from ..outputs import output_of
from ..quantized_experts import BIASES, STACKS, as_held, weights_of
from ..quantized_experts import obstacle as experts_obstacle
from ..texts import is_causal
from .folds import fold, gain_offset, is_norm, untie
from .method import Method

PROBE_TOKENS = 32
VALUES_AT_ONCE = 2**24
REFUSAL = "method 'rotate' cannot be folded into this model: {}. It needs RMS norms before each branch, as Llama has"


def rotation(size: int, seed: int) -> torch.Tensor:
    """A Hadamard matrix with random signs, times a random rotation for what is odd of the size."""
    from scipy.linalg import hadamard

    generator, even = torch.Generator().manual_seed(seed), size & -size
    odd = torch.linalg.qr(
        torch.randn(size // even, size // even, generator=generator, device="cpu", dtype=torch.float64)
    ).Q
    signs = torch.randint(2, (size, 1), generator=generator, device="cpu") * 2 - 1
    return (signs * torch.kron(odd.contiguous(), torch.from_numpy(hadamard(even)) / even**0.5)).float()


def _times(values: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Each run of the last axis that is as long as the matrix, a few at a time."""
    runs, matrix = values.detach().reshape(-1, len(matrix)), matrix.to(values.device)
    parts = runs.split(max(1, VALUES_AT_ONCE // len(matrix)))
    return torch.cat([(each.float() @ matrix).to(values.dtype) for each in parts]).view(values.shape)


def _change(module: Any, stack: str, how: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Of its weight as [..., N, K]."""
    if experts_in(module):
        fold(module, stack, as_held(module, stack, how(weights_of(module, stack))))
    else:
        fold(module, "weight", how(module.weight))


def _turn_inputs(module: nn.Module, matrix: torch.Tensor) -> None:
    _change(module, STACKS[0], lambda weight: _times(weight, matrix))


def _turn_outputs(module: nn.Module, matrix: torch.Tensor) -> None:
    _change(module, STACKS[1], lambda weight: _times(weight.mT, matrix).mT)
    for name in ("bias", BIASES[1]):
        if (bias := module._parameters.get(name)) is not None:
            fold(module, name, _times(bias, matrix))


def _stream(model: nn.Module, width: int, batch: Batch) -> tuple[dict[nn.Module, list[nn.Module]], list[nn.Module]]:
    """Each norm of the stream with the layers that read it, and the layers that add to the stream."""
    readers: dict[nn.Module, list[nn.Module]] = {}
    writers, latest = list[nn.Module](), list[Any]()

    def see(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if is_norm(module):
            readers[module], latest[:] = [], (module, output)
        elif latest and experts_in(module):
            readers[latest[0]].append(module)
            writers.append(module)
        elif latest and input_of(Batch(args, kwargs)).untyped_storage() is latest[1].untyped_storage():
            readers[latest[0]].append(module)
        elif isinstance(module, nn.Linear) and module.out_features == width:
            writers.append(module)

    with ExitStack() as hooks:
        for module in model.modules():
            weight = module._parameters.get("weight")
            is_matrix = weight is not None and weight.dim() == 2 and not isinstance(module, nn.Embedding)
            if is_matrix or (is_norm(module) and len(module.weight) == width) or experts_in(module):  # type: ignore[arg-type]
                hooks.enter_context(module.register_forward_hook(see, with_kwargs=True))
        batch.run(model)
    return readers, writers


def _gain(norm: Any) -> torch.Tensor | None:
    """None unless it is an RMS norm."""
    gain = norm.weight.detach().float() + gain_offset(norm)
    x = torch.linspace(0, 2, len(gain)).to(norm.weight)[None, None]
    right = nn.functional.rms_norm(x.float(), gain.shape, gain)
    return gain if (norm(x) - right).norm() <= right.norm() / 20 else None


@dataclass(frozen=True)
class Rotate(Method):
    """Folds the norms' gains, and then rotations drawn from `seed`, into the weights. It unties the embeddings."""

    seed: int = 0

    uses_calibration = False

    def fold_into(self, model: Any) -> None:
        """If it raises, the caller puts the parameters back."""
        embedding = model.get_input_embeddings() if is_causal(model) else None
        if not isinstance(embedding, nn.Embedding):
            raise ValueError(REFUSAL.format("it is no causal language model with an unquantized embedding"))
        ids = torch.arange(min(PROBE_TOKENS, getattr(model.config, "max_position_embeddings", PROBE_TOKENS)))
        batch = batches_of(model, ids[None] * 7 % embedding.num_embeddings)[0]
        before, turn = output_of(batch.run(model)).values, rotation(embedding.embedding_dim, self.seed)
        readers, writers = _stream(model, len(turn), batch)
        names = {module: name for name, module in model.named_modules()}
        for norm, layers in readers.items():
            if _gain(norm) is None or not layers:
                raise ValueError(REFUSAL.format(f"{names[norm]} is no RMS norm that unquantized layers read"))
            if why := next(filter(None, (experts_obstacle(each) for each in layers if experts_in(each))), ""):
                raise ValueError(REFUSAL.format(why))
        untie(model)
        fold(embedding, "weight", _times(embedding.weight, turn))
        for norm, layers in readers.items():
            gain: Any = _gain(norm)
            matrix = gain[:, None] * turn.to(gain.device)
            for layer in layers:
                _turn_inputs(layer, matrix)
            fold(norm, "weight", torch.full_like(norm.weight, 1 - gain_offset(norm)))  # type: ignore[arg-type]
        for layer in writers:
            _turn_outputs(layer, turn)
        for module in model.modules():
            pair = [getattr(module, name, None) for name in ("v_proj", "o_proj")]
            if all(isinstance(each, nn.Linear) for each in pair) and hasattr(module, "head_dim"):
                _turn_outputs(module.v_proj, within := rotation(module.head_dim, self.seed + 1))
                _turn_inputs(module.o_proj, within)
        # The median, since a router may break a tie the other way.
        changes = (output_of(batch.run(model)).values - before).std(1) / before.std(1)
        if not changes.nanmedian() < max(0.01, 32 * torch.finfo(embedding.weight.dtype).eps):
            raise ValueError(REFUSAL.format("its output would change"))
