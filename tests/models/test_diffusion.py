"""diffusers' SDXL image-to-image pipeline: the real architecture, built small, with random weights."""

import json
import string

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.models import dequantized

PARTS = ("unet", "text_encoder", "text_encoder_2")


def pipeline(folder, device):
    diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    words = [
        *string.ascii_lowercase,
        *(f"{each}</w>" for each in string.ascii_lowercase),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    (folder / "vocab.json").write_text(json.dumps({word: place for place, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 2}
    text = transformers.CLIPTextConfig(vocab_size=54, bos_token_id=52, eos_token_id=53, projection_dim=32, **sizes)
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(2, 4),
        cross_attention_dim=64,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + 32,
    )
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    made = diffusers.StableDiffusionXLImg2ImgPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(32, 32), **blocks).eval(),
        text_encoder=transformers.CLIPTextModel(text).eval(),
        text_encoder_2=transformers.CLIPTextModelWithProjection(text).eval(),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        unet=unet.eval(),
        scheduler=diffusers.EulerDiscreteScheduler(steps_offset=1),
    )
    made.set_progress_bar_config(disable=True)
    return made.to(device)


def image(pipe):
    start = torch.rand(1, 3, 32, 32, generator=(generator := torch.Generator().manual_seed(0)))
    return pipe("a red kite", image=start, strength=0.6, num_inference_steps=5, generator=generator, output_type="np")[
        0
    ]


def psnr(found, right):
    return -10 * np.log10(np.mean((found - right) ** 2) + 1e-30)


def test_the_image_is_that_of_the_quantized_weights_and_its_error_falls_with_bits(tmp_path, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # its noise would exceed our kernels'
    pipe = pipeline(tmp_path, device)
    right, decibels = image(pipe), {}
    for format in ("int8/row", "int4/g32/asym"):
        twin = type(pipe)(**pipe.components | {name: dequantized(getattr(pipe, name), format) for name in PARTS})
        for name in PARTS:
            assert set(wb.layers(wb.convert(getattr(pipe, name), format)).weight) == {format}
        decibels[format] = psnr(found := image(pipe), right)
        print(f"{format}: the image's PSNR is {decibels[format]:.1f} dB")
        assert psnr(found, image(twin)) > decibels[format] + 20
        for name in PARTS:
            wb.restore(getattr(pipe, name))
    assert decibels["int8/row"] > decibels["int4/g32/asym"] + 15 > 40
    assert np.array_equal(image(pipe), right)
