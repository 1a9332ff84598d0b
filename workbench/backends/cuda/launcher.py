"""Launches a cubin with as little host work as Python allows.

CuPy loads the cubin as a RawKernel. The launch itself goes to the driver, because CuPy has no launch
attributes, and so no overlapped launch. Parameters are packed once; a call patches only the addresses.
"""

import ctypes
import struct
import tempfile
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import cupy
import torch
from cuda.bindings import driver

from ...core import CompileError, CudaFunction, Launch, Scalar, Size, TensorMap, cdiv
from ...core.machine import machine_of
from ..binary import Binary

Locate = Callable[[torch.Tensor], tuple[int, int]]  # a stand-in's slot among a call's pointers, and its byte offset

TENSOR_MAP_BYTES = 128
MOST_ADDRESSES = 256  # that one tensor map remembers
INTEGERS = {struct.calcsize(code): struct.Struct(code) for code in "bhiq"}
FLOATS = {struct.calcsize(code): struct.Struct(code) for code in "fd"}
SUCCESS = driver.CUresult.CUDA_SUCCESS


def _checked(result: tuple[Any, ...], doing: str) -> Any:
    if result[0] != SUCCESS:
        raise RuntimeError(f"CUDA failed {doing}: {result[0].name}")
    return result[-1]


@cache
def _load(binary: Binary, device: int) -> Any:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file, cupy.cuda.Device(device):
        file.write(binary.code)
        file.flush()
        raw_kernel = cupy.RawModule(path=file.name).get_function(binary.name)
        raw_kernel.max_dynamic_shared_size_bytes = binary.dynamic_shared_bytes
        return raw_kernel, raw_kernel.kernel.ptr


def set_constant(binary: Binary, device: int, name: str, value: bytes) -> None:
    """Once the card is idle."""
    module = _checked(driver.cuFuncGetModule(driver.CUfunction(_load(binary, device)[1])), "to find a kernel's module")
    found = driver.cuModuleGetGlobal(module, name.encode())
    _checked(found, f"to find {name}")
    torch.cuda.synchronize(device)
    _checked(driver.cuMemcpyHtoD(found[1], bytearray(value), len(value)), f"to set {name}")
    torch.cuda.synchronize(device)


@cache
def _raised_limit(binary: Binary, device: int, dynamic_bytes: int) -> int:
    raw_kernel = _load(binary, device)[0]
    with cupy.cuda.Device(device):
        raw_kernel.max_dynamic_shared_size_bytes = max(raw_kernel.max_dynamic_shared_size_bytes, dynamic_bytes)
    return dynamic_bytes


def _spreading_bytes(binary: Binary, blocks: int, device: int) -> int:
    machine = machine_of(f"cuda:{device}")
    too_many = machine.shared_bytes_per_block(cdiv(blocks, machine.sms) + 1)
    return _raised_limit(binary, device, max(binary.dynamic_shared_bytes, too_many + 1024 - binary.static_shared_bytes))


@cache
def _resident_clusters(binary: Binary, cluster: int, device: int) -> int:
    """A cluster must fit in one GPC, so fewer can run at once than the count of SMs suggests."""
    config = driver.CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.sharedMemBytes = cluster, binary.threads, binary.dynamic_shared_bytes
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    with cupy.cuda.Device(device):
        cupy.cuda.runtime.setDevice(device)  # a new thread has no context until then
        found = driver.cuOccupancyMaxActiveClusters(driver.CUfunction(_load(binary, device)[1]), config)
    return max(1, int(_checked(found, "to count the clusters that fit")))


def _encode(tensor_map: TensorMap, address: int) -> bytes:
    tensor, kinds = tensor_map.tensor, driver.CUtensorMapDataType
    width = tensor.element_size()
    kind = "FLOAT32" if tensor.dtype == torch.float32 else f"UINT{8 * width}"  # TMA adds fp32, and only copies the rest
    swizzle = f"{tensor_map.swizzle}B" if tensor_map.swizzle else "NONE"
    encoded = driver.cuTensorMapEncodeTiled(
        getattr(kinds, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        tensor.dim(),
        address,
        [driver.cuuint64_t(size) for size in reversed(tensor.shape)],
        [driver.cuuint64_t(stride * width) for stride in reversed(tensor.stride()[:-1])],
        [driver.cuuint32_t(size) for size in reversed(tensor_map.box)],
        [driver.cuuint32_t(1)] * tensor.dim(),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{tensor_map.fetched_bytes}B"),
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    tensor_map_object = _checked(encoded, "to encode a tensor map")
    return ctypes.string_at(tensor_map_object.getPtr(), TENSOR_MAP_BYTES)


class _MapParameter:
    """A tensor map within the packed parameters. A model's layers share it, so it remembers their addresses."""

    def __init__(self, tensor_map: TensorMap, room: memoryview, at: int, slot: int, offset: int) -> None:
        self.tensor_map, self.room, self.slot, self.offset = tensor_map, room, slot, offset
        self.handle = driver.CUtensorMap(_ptr=at)
        self.address = 0
        self.known: dict[int, bytes] = {}

    def point_at(self, address: int) -> None:
        if known := self.known.get(address):
            self.room[:] = known
        elif self.address:  # a tenth of the cost of encoding
            _checked(driver.cuTensorMapReplaceAddress(self.handle, address), "to move a tensor map")
        else:
            self.room[:] = _encode(self.tensor_map, address)
        if not known and len(self.known) < MOST_ADDRESSES:
            self.known[address] = bytes(self.room)
        self.address = address


class Launcher:
    def __init__(self, launch: Launch, binary: Binary, args: Sequence[Any], locate: Locate, device: int) -> None:
        self._name, self._device, self._locate = binary.name, device, locate
        self._pointers: list[tuple[int, int, int]] = []  # word of the buffer, slot, byte offset
        self._scalars: list[tuple[int, int]] = []
        self._sizes: list[tuple[struct.Struct, int, int]] = []  # with the byte of the buffer, and the slot
        self._maps: list[_MapParameter] = []
        self._lock = threading.Lock()
        self._members = iter(binary.members)
        self._pack_all(args, binary.parameter_sizes)
        self._function = driver.CUfunction(_load(binary, device)[1])

        self._config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
        block = launch.block if isinstance(launch.function, CudaFunction) else (binary.threads,)
        config.blockDimX, config.blockDimY, config.blockDimZ = (*block, 1, 1)[:3]
        config.sharedMemBytes = binary.dynamic_shared_bytes
        if (cluster := launch.persistent_cluster) > 1:
            config.gridDimX = min(launch.grid[0], cluster * _resident_clusters(binary, cluster, device))
        if launch.spread:
            config.sharedMemBytes = _spreading_bytes(binary, config.gridDimX * config.gridDimY, device)
        if launch.overlap:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        self._stream = -1

    def _pack_all(self, args: Sequence[Any], sizes: Sequence[int]) -> None:
        if len(sizes) != len(args):
            raise CompileError(f"{self._name} has {len(sizes)} parameters, and its launch gives {len(args)}")
        # Every parameter starts on a boundary that suits a tensor map.
        starts = list(accumulate((size + -size % TENSOR_MAP_BYTES for size in sizes), initial=0))
        memory = bytearray(starts[-1] + TENSOR_MAP_BYTES)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        skipped = -address % TENSOR_MAP_BYTES
        self._buffer, self._address = memoryview(memory)[skipped : skipped + starts[-1]], address + skipped
        self._words, self._floats = self._buffer.cast("Q"), self._buffer.cast("f")
        self._table = array("Q", [self._address + start for start in starts])
        self._table_address = self._table.buffer_info()[0]
        for index, value in enumerate(args):
            try:
                self._pack(value, starts[index], sizes[index])
            except (struct.error, KeyError) as error:
                raise CompileError(f"argument {index} of {self._name} does not fit its {sizes[index]} bytes") from error

    def _pack(self, value: Any, at: int, size: int) -> None:
        if value is None:
            return
        if isinstance(value, Size):
            self._sizes.append((INTEGERS[size], at, value.slot))
        elif isinstance(value, int):
            INTEGERS[size].pack_into(self._buffer, at, value)
        elif isinstance(value, dict):
            for member in value.values():
                offset, width = (0, 0) if isinstance(member, dict) else next(self._members)
                self._pack(member, at + offset, width)
        elif isinstance(value, tuple):
            width = size // len(value)
            for index, member in enumerate(value):
                self._pack(member, at + index * width, width)
        elif isinstance(value, TensorMap) and size == TENSOR_MAP_BYTES:
            self._maps.append(
                _MapParameter(value, self._buffer[at : at + size], self._address + at, *self._locate(value.tensor))
            )
        elif isinstance(value, Scalar) and size == 4:
            self._scalars.append((at // 4, value.slot))
        elif isinstance(value, torch.Tensor) and size == 8:
            self._pointers.append((at // 8, *self._locate(value)))
        else:
            (FLOATS if isinstance(value, float) else INTEGERS)[size].pack_into(self._buffer, at, value)

    def __call__(self, pointers: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        with self._lock:
            for word, slot, offset in self._pointers:
                self._words[word] = pointers[slot] + offset
            for word, slot in self._scalars:
                self._floats[word] = scalars[slot]
            for width, at, slot in self._sizes:
                width.pack_into(self._buffer, at, scalars[slot])
            if stream != self._stream:
                self._config.hStream = self._stream = stream
            try:
                self._launch(pointers)
            except RuntimeError:
                if int(driver.cuCtxGetCurrent()[1] or 0):
                    raise
                # A new thread has no CUDA context until the runtime gives it one.
                cupy.cuda.runtime.setDevice(self._device)
                self._launch(pointers)

    def _launch(self, pointers: Sequence[int]) -> None:
        for tensor_map in self._maps:
            if (address := pointers[tensor_map.slot] + tensor_map.offset) != tensor_map.address:
                tensor_map.point_at(address)
        if (result := driver.cuLaunchKernelEx(self._config, self._function, self._table_address, 0))[0]:
            _checked(result, "to launch a kernel")
