import re

import pytest

import workbench as wb
from tests.support import cells
from workbench.analysis import sass
from workbench.backends import binary

SQUARE = wb.Problem(4096, 4096, 4096, device="cpu")
HOPPER_TILE = {"block_m": 128, "block_n": 256, "block_k": 64, "swap": 0}


def counts(code, loop="main loop"):
    table = code.instructions()
    return dict(table[table.loop == loop][["instruction", "count"]].values)


def test_hopper_s_two_loops_are_found_in_the_code_that_runs():
    code = wb.source(SQUARE, "cuda_hopper", HOPPER_TILE, stage="sass")
    assert counts(code)["HGMMA.64x256x16"] == 4
    assert counts(code, "loading loop")["UTMALDG.4D"] == 2
    assert "tensor cores: 4 × HGMMA.64x256x16" in code.summary
    assert "spills: none" in code.summary
    (launch,) = code.launches
    run = binary.disassembled(launch.binary.code, launch.name)
    assert [each.text.split("*/")[1].split() for each in launch.lines("sass") if "*/" in each.text] == [
        line.split("*/")[1].strip(" ;").split() for line in run.splitlines() if "*/" in line
    ]
    ptx = wb.source(SQUARE, "cuda_hopper", HOPPER_TILE, stage="ptx").frame()
    assert set(ptx[ptx.text.str.contains("wgmma.mma_async")].file) == {"direct_loader.cuh"}
    text = wb.source(SQUARE, "cuda_hopper", HOPPER_TILE)
    assert all(each in text for each in ("#define TILE_COLS 256", "// ---- shell.cuh", "struct Shell"))


@pytest.mark.parametrize(("stage", "product"), [("ttgir", r"tt\.dot"), ("ptx", "mma.sync"), ("sass", "HMMA")])
def test_each_stage_of_a_cell_s_triton_is_tied_to_its_lines(stage, product):
    mine = cells.Notebook().run(cells.TRITON)["mine"]
    code = wb.source(wb.Problem(64, 64, 256), mine, stage=stage, chip="sm_80")
    lines = code.frame()
    (written,) = set(lines[lines.text.str.contains(product)].source)
    assert "tl.dot" in written
    assert f"  {written}\n" in code
    assert "#loc" not in code
    assert "HMMA.16816" in code._repr_html_()


SPILLING = r"""
extern "C" __global__ void spilling(const float4* x, const short* y, float* out, int n) {
  float held[64] = {};
#pragma unroll 1
  for (int i = 0; i < n; ++i) {
    held[y[i] & 63] += x[i].x * x[i].y + x[i].z * x[i].w;  // <b>
    __syncthreads();
  }
  *out = held[n & 63];
}"""


def test_widths_barriers_and_spills_of_a_cell_s_cuda_are_counted():
    @wb.kernel("linear")
    def spilling(problem, args, config):
        return wb.Launch(SPILLING, (1,), (args.x, args.weight, args.out, 9), threads=32)

    code = wb.source(SQUARE, spilling, stage="sass")
    wanted = {"LDG of 16 B": 1, "LDG of 2 B": 1, "LDL of 4 B": 1, "STL of 4 B": 1, "BAR.SYNC": 1}
    assert wanted.items() <= counts(code).items()
    assert "256 B spilled" in code.summary
    assert "// spilling.cu:7  __syncthreads();" in code
    assert "// <b>" not in code._repr_html_()


def test_a_wait_that_lies_out_of_line_belongs_to_its_loop():
    text = "outer: MOV inner: SYNCS @P0:wait back: HMMA @P1:inner STG @P2:outer EXIT wait: SYNCS @P0:wait :back NOP"
    words = [re.sub(r"(.*):(\w+)", r"\1 BRA `(\2)", word).strip() for word in text.split()]
    lines = [word if word.endswith(":") else f"/*0*/ {word}" for word in words]
    main, whole = sass.loops_of(lines)
    assert [each.name for each in main.body] == ["SYNCS", "BRA", "HMMA", "BRA", "SYNCS", "BRA", "BRA"]
    assert len(whole.body) == 11


def test_every_launch_of_a_call_is_shown():
    code = wb.source(wb.Problem(64, 64, 4096), "cuda_hopper", {"split_k": 4, "cluster_k": 1}, stage="ptx")
    assert list(code.frame().launch.unique()) == ["hopper_gemm", "sum_partials"]


def test_the_chip_follows_the_problem_and_the_kernel():
    on_cpu = wb.Problem(8, 64, 1024, "bf16", "int4/g128", device="cpu")
    assert wb.source(on_cpu).heading.endswith("on this CPU")
    assert wb.source(on_cpu, "cuda_mixed").heading.endswith("on sm_90")
    assert wb.source(on_cpu, chip="sm_86").heading.endswith("on sm_86")
    assert wb.source(SQUARE).heading.endswith("on sm_90")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stage": "llvm"}, "stage is 'llvm'; it must be one of"),
        ({"chip": "H100"}, "chip is 'H100'"),
        ({"kernel": "cublas"}, "cublas, which has no code of ours"),
        ({"kernel": "cuda_tiled", "stage": "ttgir"}, "cuda_tiled has only source, ptx, sass"),
        ({"kernel": "cuda_hopper", "chip": "sm_80"}, "needs an sm_90 GPU"),
    ],
)
def test_what_cannot_be_shown_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        wb.source(SQUARE, **options)
