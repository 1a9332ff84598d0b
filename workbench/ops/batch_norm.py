"""Batch norm, on x as [outer, channels, inner]. Every dense order of a tensor's axes is that, for some two sizes."""

import math

import torch

from .definition import op

FORMATS = "fp16", "bf16", "fp32", "fp64"
PER_CHANNEL = "channels"
WHOLE = "outer channels inner"
Tensor = torch.Tensor


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _per_channel(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))


def _inputs(outer: int, channels: int, inner: int, dtype: torch.dtype, training: bool) -> list[Tensor]:
    x, parts = torch.randn(outer, channels, inner) + 2 * torch.randn(channels, 1), torch.randn(4, channels)
    parts = parts.to(torch.promote_types(dtype, torch.float32))
    return [
        x.to(dtype),
        *(each.clone() for each in (parts[0], parts[1], parts[2], parts[3].exp())[: 2 if training else 4]),
    ]


def _as_images(x: Tensor) -> Tensor:
    """In four axes, from which torch tells whether it is channels-last."""
    (outer, channels, inner), batch = x.shape, math.gcd(len(x), 64)
    side = math.isqrt(places := inner if inner > 1 else outer // batch)
    plane = (side, side) if side * side == places else (places, 1)
    return x.view(outer, channels, *plane) if inner > 1 else x.view(batch, *plane, channels).permute(0, 3, 1, 2)


def _as_given(images: Tensor, x: Tensor) -> Tensor:
    return (images if x.shape[2] > 1 else images.permute(0, 2, 3, 1)).reshape(x.shape)


def _uses_cudnn(x: Tensor) -> bool:
    """As F.batch_norm chooses."""
    return x.is_cuda and x.dtype != torch.bfloat16


def _by_torch(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, *, training: bool, momentum: float, eps: float
) -> tuple[Tensor | None, ...]:
    normalize = torch.cudnn_batch_norm if _uses_cudnn(x) else torch.native_batch_norm
    out, *found = normalize(_as_images(x), weight, bias, mean, var, training, momentum, eps)
    return _as_given(out, x), *(found[:2] if training else (None, None)), None, None


@op(
    {"x": WHOLE, **dict.fromkeys(("weight", "bias", "running_mean", "running_var"), PER_CHANNEL)},
    flops=lambda outer, channels, inner, training: (6 if training else 3) * outer * channels * inner,
    inputs=_inputs,
    outputs={
        "out": lambda x: x,
        **dict.fromkeys(("mean", "inverse_std"), lambda x, training: _per_channel(x) if training else None),
        "new_mean": lambda running_mean, training: running_mean if training else None,
        "new_var": lambda running_var, training: running_var if training else None,
    },
    in_place={"new_mean": "running_mean", "new_var": "running_var"},
    formats=FORMATS,
    peer=_by_torch,
)
def batch_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    *,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Tensor | None, ...]:
    """In training it also gives the batch's statistics, and the running ones after it."""
    wide, count = _wide(x), x.shape[0] * x.shape[2]
    if training:
        var, mean = torch.var_mean(wide, (0, 2), correction=0)
    else:
        assert running_mean is not None
        assert running_var is not None
        mean, var = running_mean.to(wide), running_var.to(wide)
    inverse_std = (var + eps).rsqrt()
    out = (wide - mean[:, None]) * (inverse_std if weight is None else inverse_std * weight)[:, None]
    out = (out if bias is None else out + bias[:, None]).to(x.dtype)
    if not training:
        return out, None, None, None, None
    moved = [
        None if old is None else ((1 - momentum) * old.to(new) + momentum * new).to(old.dtype)
        for old, new in ((running_mean, mean), (running_var, var * (count / max(1, count - 1))))
    ]
    return out, mean, inverse_std, *moved


def _backward_inputs(outer: int, channels: int, inner: int, dtype: torch.dtype) -> list[Tensor]:
    x, weight, _ = _inputs(outer, channels, inner, dtype, training=True)
    var, mean = torch.var_mean(_wide(x), (0, 2), correction=0)
    return [x, (torch.randn_like(x) + x / 4), mean, (var + 1e-5).rsqrt(), weight]


def _backward_by_torch(
    x: Tensor, gradient: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor, *, training: bool
) -> tuple[Tensor, ...]:
    images, pulls, aten = _as_images(x), _as_images(gradient), torch.ops.aten
    if training and _uses_cudnn(x):
        rest = weight, None, None, mean, inverse_std, 1e-5, x.new_empty(0, dtype=torch.uint8)
        found, *others = aten.cudnn_batch_norm_backward(images, pulls, *rest)
    else:
        statistics = (None, None, mean, inverse_std) if training else (mean, inverse_std**-2, mean, inverse_std)
        found, *others = aten.native_batch_norm_backward(pulls, images, weight, *statistics, training, 0, [True] * 3)
    return _as_given(found, x), *others


@op(
    {"x": WHOLE, "gradient": WHOLE, **dict.fromkeys(("mean", "inverse_std", "weight"), PER_CHANNEL)},
    flops=lambda outer, channels, inner: 9 * outer * channels * inner,
    inputs=_backward_inputs,
    outputs={"x_gradient": lambda x: x, "weight_gradient": _per_channel, "bias_gradient": _per_channel},
    formats=FORMATS,
    peer=_backward_by_torch,
)
def batch_norm_backward(
    x: Tensor,
    gradient: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None = None,
    *,
    training: bool = True,
) -> tuple[Tensor, ...]:
    normed, pulls, count = (_wide(x) - mean[:, None]) * inverse_std[:, None], _wide(gradient), x.shape[0] * x.shape[2]
    weight_gradient, bias_gradient = (pulls * normed).sum((0, 2)), pulls.sum((0, 2))
    if training:
        pulls = pulls - (bias_gradient[:, None] + normed * weight_gradient[:, None]) / max(1, count)
    factors = inverse_std if weight is None else inverse_std * weight
    return (pulls * factors[:, None]).to(x.dtype), weight_gradient, bias_gradient
