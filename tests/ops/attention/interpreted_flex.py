"""Runs the Triton kernels that Inductor writes for FlexAttention in the interpreter, in a process of its own.

Unlike torch's definition of the operator, they read the tables of blocks, with the strides that Inductor gave those.
"""

import importlib
import inspect
import sys

import torch
import triton
from torch._inductor import config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.nn.attention import flex_attention

from moe_layer.kernels.runtime import launch, offline
from moe_layer.ops.attention import flex, softmax
from tests.interpreter import patch_once_per_launch
from tests.ops.attention.cases import Case, in_a_recomputed_layer

ROWS = [[290, 1, 4, -5], [-7, 33, 260]]


def send_flex_attention_to_triton():
    patch_once_per_launch()
    driver = offline._AbsentDriver(launch.Gpu("H100", "cuda", 90, 132, 227 * 1024))
    driver.get_active_torch_device = lambda: torch.device("cpu")
    triton.runtime.driver.set_active(driver)
    config.cpu_backend, config.compile_threads, config.force_disable_caches = "triton", 1, True
    CachingAutotuner.precompile = lambda *_, **__: None

    importlib.import_module("torch._inductor.lowering")
    lowering = importlib.import_module("torch._inductor.kernel.flex.flex_attention")
    exec(inspect.getsource(inspect.unwrap(lowering.flex_attention)).replace('== "cpu"', '== ""'), vars(lowering))
    flex_attention._validate_device = lambda *_: None
    softmax._has_flex_kernels = lambda _: True
    sides = ("M", "N", "M1", "N1", "M2", "N2")  # The interpreter is quickest on few, large tiles.
    flex._kernel_options = lambda *_: {"BACKEND": "TRITON"} | {f"BLOCK_{side}": 128 for side in sides}


def main(how):
    send_flex_attention_to_triton()
    case = Case(heads=(2, 1), widths=(16, 16), sinks=True)  # Without sinks, a CPU's forward keeps no logsumexp.
    case.check(ROWS, torch.float16, 0.002, **({} if how == "eager" else {"wrap": in_a_recomputed_layer}))


if __name__ == "__main__":
    main(sys.argv[1])
