import pytest

from workbench.backends import binary, compiler
from workbench.core import CompileError, CudaFunction, Launch
from workbench.core.machine import chip_machine

CHIP = chip_machine("sm_80")
SOURCE = '#include "value.cuh"\nextern "C" __global__ void fill(int* out, short more) { *out = VALUE + more; }\n'


def launch_in(folder, header):
    folder.mkdir()
    (folder / "fill.cu").write_text(SOURCE)
    (folder / "value.cuh").write_text(header)
    return Launch(CudaFunction(folder / "fill.cu", "fill"), (1,), (None, 1), threads=32)


def test_a_fingerprint_follows_included_code_but_not_comments(tmp_path):
    headers = ["#define VALUE 1\n", "// one\n#define VALUE 1  // the same\n", "#define VALUE 2\n"]
    a, b, c = (compiler.fingerprint([launch_in(tmp_path / str(i), text)], CHIP) for i, text in enumerate(headers))
    assert a == b != c


def test_a_damaged_entry_is_a_miss(tmp_path, monkeypatch):
    made = compiler.compiled(launch_in(tmp_path / "kernel", "#define VALUE 1\n"), CHIP)
    assert made.parameter_sizes == (8, 2)
    monkeypatch.setenv("WORKBENCH_HOME", str(tmp_path / "other"))
    binary.publish("key", made)
    assert binary.load("key") == made
    (entry,) = (tmp_path / "other").glob("*/*")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert binary.load("key") is None


def test_compiling_works_without_a_writable_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("WORKBENCH_HOME", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="cannot be cached"):
        assert compiler.compiled(launch_in(tmp_path / "kernel", "#define VALUE 3\n"), CHIP).registers


def test_the_compiler_places_a_structs_members_by_name(tmp_path):
    (tmp_path / "named.cu").write_text(
        "struct Inner { short a; double b; }; struct Outer { int c; Inner inner; };\n"
        'extern "C" __global__ void named(int first, const Outer outer) {}\n'
    )

    def compiled(members):
        return compiler.compiled(
            Launch(CudaFunction(tmp_path / "named.cu", "named"), (1,), (0, members), threads=1), CHIP
        )

    assert compiled({"inner": {"b": 1.0, "a": 2}, "c": 3}).members == ((16, 8), (8, 2), (0, 4))
    with pytest.raises(CompileError, match='has no member "d"'):
        compiled({"d": 1})
