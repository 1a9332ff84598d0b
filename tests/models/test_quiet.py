import ctypes
import os

from workbench.models.quiet import without_lines


def test_only_the_named_lines_are_dropped(capfd):
    with without_lines(b"noise"):
        os.write(1, b"first\n")
        ctypes.CDLL(None).puts(b"noise from C, buffered")
    os.write(1, b"last\n")
    assert capfd.readouterr().out == "first\nlast\n"
