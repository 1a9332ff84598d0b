"""The decoder's peer on a CPU. LLAMA_CPP names a checkout, with llama-bench and llama-quantize built in `build`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch


def checkout() -> Path | None:
    return Path(folder) if (folder := os.environ.get("LLAMA_CPP")) else None


def _run(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ValueError(f"{command[0]} failed: {done.stderr.strip()[-300:]}")
    return done.stdout


class LlamaCpp:
    """A model in Q4_0, with a Q8_0 head."""

    def __init__(self, source: Path, model: str, folder: Path) -> None:
        self._tools, self._file, wide = source / "build" / "bin", folder / "q4_0.gguf", folder / "wide.gguf"
        _run(sys.executable, source / "convert_hf_to_gguf.py", model, "--outfile", wide)
        head = "--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0"
        _run(self._tools / "llama-quantize", "--pure", *head, wide, self._file, "Q4_0")

    def tokens_s(self, prompt: int, new_tokens: int) -> list[float]:
        """Of the prompt, and of decoding from an empty cache."""
        options = "-t", torch.get_num_threads(), "-ngl", 0, "-p", prompt, "-n", new_tokens, "-r", 1, "-o", "json"
        return [each["avg_ts"] for each in json.loads(_run(self._tools / "llama-bench", "-m", self._file, *options))]
