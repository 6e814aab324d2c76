"""Gluon under one set of names. It is experimental and its names drift, so no other file imports it."""

from triton.experimental.gluon import jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_store_wait = tma.store_wait
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
arrive_after_copies = async_copy.mbarrier_arrive


class Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Its checks are skipped: the caller has made them, and a launch takes up to seven descriptors."""


if hasattr(gl.shared_memory_descriptor, "reinterpret"):

    @jit
    def reinterpret(buffer, DTYPE: gl.constexpr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr):
        return buffer.reinterpret(DTYPE, SHAPE, LAYOUT)
else:

    @jit
    def reinterpret(buffer, DTYPE: gl.constexpr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr):
        return buffer._reinterpret(DTYPE, SHAPE, LAYOUT)


@jit
def pinned(values):
    """The values, computed and packed into registers here and now. The compiler might keep their operands instead."""
    PACK: gl.constexpr = 32 // values.dtype.primitive_bitwidth
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, is_pure=False, pack=PACK)


@jit
def prefetch_line(pointers):
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], gl.int32, is_pure=False, pack=1)


__all__ = [
    "Descriptor",
    "arrive_after_copies",
    "barrier",
    "copy_async",
    "fence_async_shared",
    "gl",
    "jit",
    "mbarrier",
    "pinned",
    "prefetch_line",
    "reinterpret",
    "tma_load",
    "tma_store",
    "tma_store_wait",
    "warpgroup_mma",
    "warpgroup_mma_init",
    "warpgroup_mma_wait",
]
