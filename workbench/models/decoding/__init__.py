"""Whole tokens of a language model on our kernels."""

from .decoder import Decoder, decoder
from .hook import generate

__all__ = ["Decoder", "decoder", "generate"]
