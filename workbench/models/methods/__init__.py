"""Methods for `wb.convert`. A name such as "awq" stands for one of these with its defaults."""

from .clipping import Clip
from .gptq import Gptq
from .method import Rtn
from .moments import Statistics
from .rotation import Rotate
from .scaling import Awq, Smooth

__all__ = ["Awq", "Clip", "Gptq", "Rotate", "Rtn", "Smooth", "Statistics"]
