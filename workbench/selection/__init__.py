"""Which kernel and configuration a call gets. Nothing here measures."""

from .. import ops  # noqa: F401  An op's file may use wb.kernel, which must not find this package half loaded.
