"""What a CUDA graph holds, while it is being captured."""

import torch
from cuda.bindings import driver


def nodes_so_far() -> int:
    """Of the current stream's capture."""
    graph = driver.cuStreamGetCaptureInfo(torch.cuda.current_stream().cuda_stream)[3]
    return int(driver.cuGraphGetNodes(graph)[-1])
