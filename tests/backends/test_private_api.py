"""Each thing that the package relies on in torch's and Triton's private API, and that nothing else reaches for any."""

import ctypes
import inspect
import pickle
import re
from pathlib import Path

import pytest
import torch
import triton
from torch.autograd import forward_ad

from tests.support.cells import Notebook
from workbench.backends import torch_private
from workbench.backends.python_code import packed
from workbench.backends.triton import private
from workbench.core import CompileError
from workbench.core.machine import chip_machine

ROOT = Path(__file__).parents[2]
PRIVATE = re.compile(
    r"\b(torch|aten|forward_ad)(\.\w+)*\._[a-zA-Z]|\btriton\.(backends|compiler|runtime|knobs|language\.semantic)"
)
CELL = """
@triton.jit(do_not_specialize=["value"])
def fill(out, value, BLOCK: tl.constexpr = 4):
    tl.store(out + tl.arange(0, BLOCK), value)

@triton.jit
def misspelt(out):
    tl.store(out, bb)

from workbench.backends.triton.private import target_arch

@triton.jit
def chip(out):
    tl.store(out, 1000 + target_arch())

tuned = triton.autotune([triton.Config({"BLOCK": 2}), triton.Config({"BLOCK": 8})], key=[])(fill)
"""


@pytest.fixture(scope="module")
def cell():
    return Notebook().run(CELL)


def test_no_other_module_reaches_for_private_api():
    sources = [path for folder in ("workbench", "kernels") for path in (ROOT / folder).rglob("*.py")]
    code = {path: re.sub(r'"""[\s\S]*?"""|"[^"\n]*"|#.*', "", path.read_text(encoding="utf-8")) for path in sources}
    assert {path for path in sources if PRIVATE.search(code[path])} == {
        Path(torch_private.__file__),
        Path(private.__file__),
    }


class Passing(torch_private.TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_each_kind_of_watcher_is_noticed():
    seen, x = [], torch.ones(2)

    def look(tensor):
        seen.append(torch_private.is_intercepted())
        return tensor + 1

    look(x)
    for watcher in (Passing(), forward_ad.dual_level()):
        with watcher:
            look(x)
    torch.vmap(look)(x)
    torch.jit.trace(look, x, check_trace=False)
    assert seen == [False, True, True, True, True]


def test_hooks_of_every_kind_are_found():
    module, every = torch.nn.ReLU(), torch.nn.modules.module
    with module.register_forward_hook(print), module.register_forward_pre_hook(repr):
        with every.register_module_forward_hook(len), every.register_module_forward_pre_hook(id):
            assert torch_private.forward_hooks(module) == [print, repr, len, id]
        assert torch_private.forward_hooks(module) == [print, repr]


def test_views_versions_trees_and_switches():
    x = torch.ones(4)
    assert [torch_private.is_alias_of(x, each) for each in (x[1:], x.clone())] == [True, False]
    assert torch_private.version_of(x) + 1 == torch_private.version_of(x[1:].add_(1))
    assert torch_private.tree_leaves(torch_private.tree_map_only(int, str, {"a": [1, 2.0]})) == ["1", 2.0]
    with torch.autocast("cpu"):
        assert torch_private.is_any_autocast_enabled()
    assert not torch_private.is_any_autocast_enabled()
    torch_private.set_deterministic_algorithms(True, warn_only=True)
    try:
        assert torch.empty(3).isnan().all()
    finally:
        torch_private.set_deterministic_algorithms(False, warn_only=False)
    assert ctypes.CDLL(torch_private.LIBRARY_FILE).omp_get_max_threads() >= 1


def test_the_products_without_public_names_take_what_the_peers_give():
    x = torch.arange(-16, 16).view(2, 16)
    assert torch.equal(torch_private.int_mm.out(x.char(), x.char().T, out=torch.empty(2, 2).int()), (x @ x.T).int())
    fused = torch_private.addmm_activation.out(torch.ones(2), x.float(), -x.float().T, out=torch.empty(2, 2))
    assert torch.equal(fused, (1 - x @ x.T).relu().float())
    assert {"out_dtype", "use_fast_accum", "out"} <= {
        each.name for each in torch_private.scaled_mm.out._schema.arguments
    }
    assert "offs" in str(torch_private.grouped_mm.default._schema)


@pytest.mark.gpu
def test_the_raw_stream_and_allocator_are_torchs_own():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_private.current_raw_stream(torch_private.current_device()) == stream.cuda_stream
    before = torch.cuda.memory_allocated()
    address = torch_private.raw_alloc(4096, stream.cuda_stream)
    assert torch.cuda.memory_allocated() == before + 4096
    torch_private.raw_delete(address)
    assert torch.cuda.memory_allocated() == before


def test_a_triton_function_can_be_read_and_sent(cell):
    fill, empty = pickle.loads(packed(cell["fill"], "fill")), inspect.Parameter.empty
    assert private.parameters(fill) == [
        ("out", False, True, empty),
        ("value", False, False, empty),
        ("BLOCK", True, True, 4),
    ]
    assert private.source_of(fill).startswith("def fill(")
    assert not private.is_gluon(fill)
    assert [private.is_autotuned(each) for each in (fill, cell["tuned"])] == [False, True]
    assert [private.is_plain_jit(each) for each in (fill, cell["tuned"])] == [True, False]
    assert private.wrapped_by(cell["tuned"]) is cell["fill"]


def test_a_launch_can_be_noted_forced_and_compiled_with_no_card(cell):
    with private.forcing({"BLOCK": 16, "num_warps": 2}):
        (request,) = private.requests_of(lambda: cell["tuned"][(1,)](torch.zeros(16), 1.0), chip_machine("sm_80"))
    made = private.compile_for(request, 80)
    assert (16 in request.constants.values(), made.name, made.threads, made.cubin[:4]) == (True, "fill", 64, b"\x7fELF")
    assert all(private.tool_path(name).exists() for name in ("cuobjdump", "nvdisasm", "ptxas"))
    assert "swizzle_byte_width=128" in private.shared_layout((64, 64), torch.float16)
    with pytest.raises(CompileError, match="bb is not defined, on line 8"):
        private.compile_for(private.Request(cell["misspelt"], {"out": "*fp32"}, {}, {}, {}), 80)


def test_a_kernel_knows_the_chip_that_it_is_compiled_for(cell):
    made = private.compile_for(private.Request(cell["chip"], {"out": "*i32"}, {}, {}, {}), 89)
    assert "arith.constant 1089 " in made.stages["ttgir"]


def test_the_interpreter_is_patched_for_one_call_only(cell):
    out, plain = torch.zeros(8, dtype=torch.bfloat16), triton.JITFunction.run
    with private.interpreting():
        cell["fill"][(1,)](out, 3)
    assert out.tolist() == [3] * 4 + [0] * 4
    assert triton.JITFunction.run is plain


@pytest.mark.gpu
def test_the_quick_allocation_gives_an_ordinary_tensor():
    made = torch_private.empty_on_current_gpu((2, 3), (1, 2), torch.bfloat16)
    assert (made.shape, made.stride(), made.dtype) == ((2, 3), (1, 2), torch.bfloat16)
    assert made.device == torch.device("cuda", torch.cuda.current_device())
    assert made.resize_(6).fill_(1).sum() == 6
