"""Puts `gluon_model` in the place of Gluon."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import triton.language as tl

from tests.kernels import gluon_model

_PACKAGES = ("moe_layer.kernels.gemm.hopper", "moe_layer.kernels.attention")
_WITHOUT_GLUON = ("rules", "plan")


def _forget_kernels():
    for name in list(sys.modules):
        package, _, module = name.rpartition(".")
        if package in _PACKAGES and module not in _WITHOUT_GLUON:
            del sys.modules[name]
            vars(sys.modules[package]).pop(module, None)


@contextmanager
def gluon_on_the_interpreter():
    _forget_kernels()
    sys.modules[f"{_PACKAGES[0]}.gluon"] = gluon_model
    with pytest.MonkeyPatch.context() as patch:
        for kind in (tl.block_type, tl.core.tensor_descriptor_base):
            patch.setattr(kind, "layout", SimpleNamespace(parent=None), raising=False)
        patch.setattr(tl.tuple, "__radd__", lambda self, other: [*other, *self], raising=False)
        yield patch
    _forget_kernels()
