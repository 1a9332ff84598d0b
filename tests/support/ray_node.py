"""Runs first in each process of the tests' Ray cluster."""

import os
import platform
from dataclasses import replace

from workbench.core import machine


def name_the_cpu():
    """So that the nodes of one computer can pass for two models."""
    plain = machine._cpu
    machine._cpu = lambda threads: replace(plain(threads), name=os.environ.get("MODEL", platform.machine()))
