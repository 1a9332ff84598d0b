"""The rotary embedding's cosines and sines, from the model's own module, so that every scaling is the model's."""

import copy
from collections.abc import Sequence
from typing import Any

import torch


class Rotary:
    def __init__(self, module: Any, length: int, device: torch.device) -> None:
        self._module = copy.deepcopy(module).cpu()
        # Past the length that they were trained for, these change their frequencies as a text grows.
        self._follows_length = "dynamic" in module.rope_type or module.rope_type == "longrope"
        self.table = self._rows(torch.arange(length)).to(device)

    def _rows(self, positions: torch.Tensor) -> torch.Tensor:
        cos, sin = self._module(torch.empty(0, dtype=torch.float32, device="cpu"), positions.cpu()[None])
        return torch.cat([each[0, :, : len(self._module.inv_freq)] for each in (cos, sin)], -1)  # most repeat them

    def start(self, longest: int) -> None:
        if self._follows_length:
            self._rows(torch.arange(1))  # which makes them forget the last text
            self.move_to(range(longest))

    def move_to(self, positions: Sequence[int]) -> None:
        if self._follows_length:
            places = torch.tensor(positions, device="cpu")
            self.table[places] = self._rows(places).to(self.table.device)
