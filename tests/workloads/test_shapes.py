import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.workloads import cells

REAL = Path(__file__).parents[3] / "shared" / "data" / "shapes"
CLEAN = [(1, 4096, 1024), (16, 512, 14336)]
LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "torch_dtype": "float16",
}


def layers(workload):
    return {"|".join(workload.notes[each]): (each.n, each.k, workload.calls[each]) for each in workload}


@pytest.mark.parametrize(
    "content",
    [
        "M,N,K\n1,4096,1024\n16,512,14336",
        "k\tm\tn\r\n1024\t1\t4096\r\n\r\n14336\t16\t512\r\n",
        "Shapes by N and K\n\nsep=;\n M ; N ; K ;note\n1;4.096;1.024,0;a,b\n;;;\n16;512,0;14 336;\n",
        '\ufeff,"M","N","K"\r0,1.0,"4,096",1.024e3\r1,16.0,512.0,14336.0\r',
        "| M | N | K |\n|---|--:|---|\n| 1 | 4096 | 1024 |\n| 16 | 512 | 14336 |\n",
        "# m n k\n  1   4096  1024\n# the down projection\n16 512 14336\n",
        "M,N,K\n1,4096,1024\nK,N,M\n14336,512,16\n1024,4096,1\n",
        "M\tN\tK\n1\t4096\t1024\n16\t512\t14336\n".encode("utf-16"),
        "M;N;K;Größe\n1;4096;1024;größer\n16;512;14336;\n".encode("cp1252"),
    ],
)
def test_files_as_people_save_them_give_the_same_problems(read, content):
    assert read(content) == [wb.Problem(*sizes) for sizes in CLEAN]


@given(st.integers(1, 2**40), st.sampled_from([",", ".", " ", "'", "_"]))
def test_a_grouped_size_is_read_rightly_or_refused(size, separator):
    text = f"{size:,}".replace(",", separator)
    if separator in ",." and size % 1000 == 0 and size < 10**6:
        with pytest.raises(ValueError, match=f"may be {size // 1000} or {size}"):
            cells.size("n", text)
    else:
        assert cells.size("n", text) == size


def test_optional_columns_and_repeats_are_read(read):
    text = (
        "m,n,k,B,dtype,weight,Bias,count\n1,2,3,4,torch.float16,INT4/g32,2,5\n1,2,3,4,half,int4/g32,yes,\n7,8,9,,fp8\n"
    )
    found = read(text)
    assert found.calls == {
        wb.Problem(1, 2, 3, "fp16", "int4/g32", batch=4, bias=True): 6,
        wb.Problem(7, 8, 9, "e4m3/row"): 1,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("M,N,K\n1,2,3\n\n1,4.000,3\n", r"line 4: n is '4.000', which may be 4 or 4000"),
        ("M,N,K\n1,1.53E+05,3\n", "line 2: n is .* a spreadsheet may have rounded"),
        ("M,N,K\n1,4,096,3\n", "line 2: it has 4 cells and the header 3"),
        ("M,N,K\n1,2\n", "line 2: k is ''"),
        ("M,N,K\n1,2.5,3\n", "line 2: n is '2.5'; it must be a whole number"),
        ("M,N,K\n1,2,3\n#DIV/0!,2,3\n", "line 3: m is '#DIV/0!'"),
        ("M,N,K\n0,2,3\n", "line 2: m is '0'"),
        ("M,N,K,dtype\n1,2,3,float64\n", "line 2: x is 'float64'"),
        ("M,N,K,m\n1,2,3,4\n", "line 1: the columns 'M' and 'm' mean the same"),
        ("N,K\n2,3\n", "line 1: the header has no column M; add one, or give m"),
        ("1,2,3\n", "none of its first 50 rows names the columns"),
        ("M,N,K\n", "it holds no shapes"),
        ("GemmTunableOp_float_TN,tn_8_4\n", "line 1: .* no TunableOp"),
        ('{\n"model_type": "llama"\n"a": 1}', "line 3: it is not valid JSON"),
        (b"PK\x03\x04...", "cannot be read as an .xlsx"),
        ({**LLAMA, "model_type": "unheard_of"}, r"model_type is 'unheard_of'.*wb.record_shapes"),
        ({**LLAMA, "hidden_size": None}, "field 'hidden_size'"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_ambiguous_or_wrong_is_named_with_its_file_and_line(read, content, message):
    with pytest.raises(ValueError, match=rf"shapes\.csv: {message}|shapes\.csv: .*{message}"):
        read(content)


def test_a_file_beyond_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(ValueError, match="larger than 16 MiB"):
        wb.read_shapes(tmp_path / "huge.csv")


def test_tunable_ops_are_column_major(read):
    text = """Validator,PT_VERSION,2.11.0
GemmAndBiasTunableOp_Half_TN,tn_91_1000_1024_ld_1024_1024_91,Default,1.2
GemmTunableOp_BFloat16_NT,nt_8_4_2
GemmTunableOp_double_NN,nn_8_4_2
GemmStridedBatchedTunableOp_float_NN,nn_64_197_198_B_12_ld_64_198_64,Default,0.1
ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_Half_TN,tn_32_16_64_ld_64_64_32_rw_1_bias_None,Default,0.1
"""
    with pytest.warns(UserWarning, match="1 lines are left out.*line 4, GemmTunableOp_double_NN"):
        assert read(text) == [
            wb.Problem(1000, 91, 1024, "fp16", bias=True),
            wb.Problem(4, 8, 2, "bf16", layout="tn"),
            wb.Problem(197, 64, 198, "fp32", batch=12, layout="nn"),
            wb.Problem(16, 32, 64, "e5m2/row", "e4m3/row", out="fp16"),
        ]


def test_a_model_is_fused_or_separate_and_cut_for_tensor_parallelism(read):
    assert layers(read(LLAMA)) == {
        "q+k+v": (6144, 4096, 32),
        "o": (4096, 4096, 32),
        "gate+up": (28672, 4096, 32),
        "down": (4096, 14336, 32),
        "lm_head": (128256, 4096, 1),
    }
    assert layers(read(LLAMA, tensor_parallel=16, fused=False, lm_head=False)) == {
        "q": (256, 4096, 32),
        "k|v": (128, 4096, 64),  # each part has a copy of one KV head
        "o": (4096, 256, 32),
        "gate|up": (896, 4096, 64),
        "down": (4096, 896, 32),
    }
    with pytest.raises(ValueError, match="tensor_parallel is 3; it must divide the 32 heads"):
        read(LLAMA, tensor_parallel=3)


def test_nested_sizes_a_free_head_width_and_experts(read):
    text = {**LLAMA, "model_type": "qwen2_moe", "head_dim": 64, "num_experts": 60, "num_experts_per_tok": 4}
    text |= {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632, "mlp_only_layers": [0, 1]}
    found = read({"model_type": "some_vision_model", "text_config": text}, lm_head=False)
    assert layers(found) == {
        "q+k+v": (3072, 4096, 32),
        "o": (4096, 2048, 32),
        "gate+up": (28672, 4096, 2),
        "down": (4096, 14336, 2),
        "router": (60, 4096, 30),
        "experts": (1408, 4096, 30),
        "shared gate+shared up": (11264, 4096, 30),
        "shared down": (4096, 5632, 30),
        "shared_expert_gate": (1, 4096, 30),
    }
    assert [each.bias for each in found[:2]] == [True, False]


def test_experts_are_one_problem_whose_m_counts_tokens(read):
    mixtral = {**LLAMA, "model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    found = [each for each in read(mixtral, m=16, weight="int4/g128", tensor_parallel=2) if each.op != "linear"]
    traits = {"op": "moe", "batch": 8, "activation": "silu", "options": {"chosen": 2}}
    assert found == [wb.Problem(16, 7168, 4096, "fp16", "int4/g128", **traits)]
    apart = [each for each in read(mixtral, x="e4m3/tensor").varied(16) if each.op != "linear"]
    assert [(each.op, each.mnk) for each in apart] == [
        ("grouped_linear", (32, 28672, 4096)),
        ("grouped_linear", (32, 4096, 14336)),
    ]
    (gpt_oss,) = (each for each in read({"model_type": "gpt_oss", "num_hidden_layers": 2}) if each.op == "moe")
    assert (gpt_oss.mnk, gpt_oss.batch, gpt_oss.bias, gpt_oss.option("clamped")) == ((1, 2880, 2880), 128, True, True)


def test_m_and_formats_replace_the_source_s(read):
    found = read(LLAMA, m=range(3, 21), x="bf16", weight="int4/g128", device="cpu")
    assert found[:5] == [wb.Problem(m, 6144, 4096, "bf16", "int4/g128", device="cpu") for m in (3, 4, 8, 16, 20)]
    assert [each.m for each in read("N,K\n2,3\n", m=range(32, 97, 32))] == [32, 64, 96]
    assert read(LLAMA)[0].x == "fp16"


def test_text_from_a_file_stays_text_in_a_notebook(read):
    found = read("M,N,K\n1,2,3\n")
    found.add(found[0], notes=["<script>"])
    assert "&lt;script&gt;" in found._repr_html_()


def test_a_model_by_name():
    try:
        found = wb.read_shapes("openai-community/gpt2")
    except FileNotFoundError:
        pytest.skip("needs to reach Hugging Face")
    assert found[0] == wb.Problem(1, 2304, 768, layout="nn", bias=True)
    assert found[-1] == wb.Problem(1, 50257, 768)


@pytest.mark.skipif(not REAL.exists(), reason="needs the folder of public shape files beside the checkout")
@pytest.mark.parametrize(
    ("pattern", "calls", "sample"),
    [
        ("tritonbench*", 58, wb.Problem(152710, 2048, 512, bias=True)),
        ("aiter_llama*", 295, wb.Problem(288, 1280, 8192)),
        ("aiter_a8w8*", 66, wb.Problem(256, 57344, 8192, "e4m3/row")),
        ("tunableop*", 1234, wb.Problem(1000, 91, 1024, "fp32", bias=True)),
        ("N=576*", 18, wb.Problem(2, 576, 7168, "e4m3/g128", "e4m3/128x128")),
        ("config_bloom*", 5, wb.Problem(1, 8192, 2048, bias=True)),
        ("config_gpt-oss*", 24 * 4 + 1, wb.Problem(1, 5120, 2880, bias=True)),
        ("config_deepseek*", 61 * 4 + 3 * 2 + 58 * 4 + 1, wb.Problem(1, 2112, 7168)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_real_files(pattern, calls, sample):
    found = wb.read_shapes(next(REAL.glob(pattern)))
    assert sum(found.calls.values()) == calls
    assert sample in found


def test_a_nested_config_gets_its_own_family_s_defaults(read):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 2}
    found = layers(read({"model_type": "gemma3", "text_config": text}, "config.json"))
    assert (found["q+k+v"], found["o"]) == (((8 + 2 * 4) * 256, 2560, 2), (2560, 8 * 256, 2))


def test_reading_shapes_can_be_a_programs_first_use(tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k\n1,2,3\n")
    script = "import sys, workbench as wb; print(wb.read_shapes(sys.argv[1])[0].label)"
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "shapes.csv"], text=True) == "1×2×3 bf16\n"
