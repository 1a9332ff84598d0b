"""Small models, and checkpoints written from the layouts' definitions with none of our own packing."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

REAL = Path(__file__).parents[3] / "shared" / "data" / "checkpoints"
TOKENS = torch.tensor([[5, 9, 33, 2, 61, 17]])
DOWN = "model.layers.0.mlp.down_proj"


def small_model(kind="llama", dtype=torch.float32, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2}
    if kind not in ("gpt2", "bloom"):
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.02)  # they start as zeros, which would hide a lost one
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits


def same_bits(first, second):
    if first is None or second is None:
        return first is second
    as_bytes = [each.cpu().contiguous().flatten().view(torch.uint8) for each in (first, second)]
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(*as_bytes)


def as_words(numbers):
    return torch.tensor(numbers, dtype=torch.int64).to(torch.int32)


def streamed(rows, bits):
    """Each row as one little-endian number, cut into words."""
    numbers = [sum(code << bits * place for place, code in enumerate(row)) for row in rows.tolist()]
    starts = range(0, rows.shape[1] * bits, 32)
    return as_words([[number >> start & 0xFFFFFFFF for start in starts] for number in numbers])


def integer_parts(bits, n=32, k=64, group=32, seed=0):
    """Unsigned codes [N, K], and scales and zero points [N, groups]. No zero point is 0."""
    generator, blocks = torch.Generator().manual_seed(seed), (n, -(-k // group))
    scales = (torch.rand(blocks, generator=generator) / 2**bits / 8 + 1e-4).half()
    codes = torch.randint(2**bits, (n, k), generator=generator)
    return codes, scales, torch.randint(1, 2**bits, blocks, generator=generator)


def values(codes, scales, zeros, groups):
    return (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq_tensors(layer, bits, codes, scales, stored_zeros, groups=None):
    parts = {"qweight": streamed(codes, bits).T, "qzeros": streamed(stored_zeros.T, bits), "scales": scales.T}
    parts |= {} if groups is None else {"g_idx": groups.int()}
    return {f"{layer}.{part}": tensor for part, tensor in parts.items()}


def write(folder, tensors, quantization=None, shards=1, **config):
    folder.mkdir(exist_ok=True)
    config |= {"quantization_config": quantization} if quantization else {}
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{place + 1:05}-of-{shards:05}.safetensors" for place in range(shards)]
    # Dealt out in turn, so that one layer's tensors lie in several shards.
    homes = {name: files[place % shards] if shards > 1 else "model.safetensors" for place, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({name: tensors[name].contiguous().clone() for name in homes if homes[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def write_gptq_model(folder, model, is_quantized, rename=lambda name: name):
    """Gives those layers random 4-bit weights, in the model and in a checkpoint of it."""
    tensors = {}
    for name, parameter in model.named_parameters():
        layer = name.removesuffix(".weight")
        if layer == name or parameter.dim() != 2 or not is_quantized(layer):
            tensors[rename(name)] = parameter.data
            continue
        weight = parameter.data if isinstance(model.get_submodule(layer), torch.nn.Linear) else parameter.data.T
        codes, scales, zeros = integer_parts(4, *weight.shape, seed=len(tensors))
        groups = torch.arange(weight.shape[1]) // 32
        weight.copy_(values(codes, scales, zeros, groups))
        tensors |= gptq_tensors(rename(layer), 4, codes, scales, zeros - 1, groups)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
    return write(folder, tensors, settings, **model.config.to_dict() | {"architectures": [type(model).__name__]})


def edit_tensors(folder, changes, metadata=None):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: each.contiguous().clone() for name, each in tensors.items() if each is not None}
    save_file(kept, folder / "model.safetensors", metadata)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
