"""Tables that could be misread are read rightly, or refused by their line."""

import openpyxl
import pytest

import workbench as wb

from .test_shapes import CLEAN


@pytest.mark.parametrize(
    "content",
    [
        "name,M,N,K\n#1,1,4096,1024\n#2,16,512,14336\n",
        "M,N,K\nrows,columns,terms\n1,4096,1024\n16,512,14336\nTotal,,\n",
        "name,M,N,K\na,1,4096,1024\nb,16,512,14336\nTotal,17,4608,15360\n",
        "layer   M    N      K\nqkv     1    4 096  1 024\n        16   512    14 336\n",
        "Größe;M;N;K\nä;1;4096;1024\nö;16;512;14336\n".encode("cp1252"),
    ],
)
def test_rows_are_neither_lost_nor_shifted(read, content):
    assert [each.mnk for each in read(content)] == CLEAN


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("M,N,K\n1,4096,1024\n16,512,14,336\n", "line 3: it has 4 cells"),
        ("M,N,K,count\n1,4096,1024\n16,512,14,336\n", "line 3: it may mean"),
        ('M,N,K,note\n1,4096,1024,"open\n16,512,14336,x\n', "line 2: a quote is left open"),
        ("M,N,K\n1,4096,1.43E+04\n", "line 2: .* may have rounded"),
        ("M,N,K\n1,4096,1024\n16,512,14336\n17,4608,15360\n", "line 4: its sizes are the sums"),
    ],
)
def test_an_ambiguous_row_is_named(read, content, words):
    with pytest.raises(ValueError, match=words):
        read(content)


def test_a_workbook_s_visible_sheets_are_read(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the shapes"])
    for state, sizes in (("visible", CLEAN[0]), ("hidden", (9, 9, 9)), ("visible", CLEAN[1])):
        sheet = book.create_sheet()
        sheet.sheet_state = state
        sheet.append(["M", "N", "K"])
        sheet.append(sizes)
    book.save(path := tmp_path / "shapes.xlsx")
    assert [each.mnk for each in wb.read_shapes(path)] == CLEAN
    sheet.append([1, "=2*B2", 8])
    book.save(path)
    with pytest.raises(ValueError, match="row 3: n is '=2"):
        wb.read_shapes(path)
