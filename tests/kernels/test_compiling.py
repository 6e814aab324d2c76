"""Every kernel compiles, with no GPU, and fits the shared memory of the GPU that it is for."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moe_layer.core.formats import FORMATS
from tests.tiers import slow_but

pytest.importorskip("triton")
DEFAULT_TIER = [
    "sm_80 triton llama4",
    "gfx942 triton gpt-oss",
    "sm_90 hopper qwen3 cooperative",
]
EVERY_CASE = [
    *(
        f"{gpu} triton {problem}"
        for gpu in ("sm_80", "sm_86", "sm_90", "gfx942")
        for problem in ("qwen3", "llama4", "gpt-oss", "ragged", "adapter", "float32", "accumulating")
    ),
    *(
        f"sm_90 hopper {problem} {schedule}"
        for problem in ("qwen3", "llama4", "gpt-oss", "ragged", "adapter")
        for schedule in ("cooperative", "pingpong")
    ),
    "sm_90 hopper accumulating",
    "sm_90 hopper accumulating-gpt-oss",
    *(f"sm_90 hopper fp8{model}" for model in ("", "-recomputed", "-llama4", "-gpt-oss", "-gemma4", "-nemotron")),
]


def compiled_kernels(case, module="compile_cases"):
    return words_from_python("-m", f"tests.kernels.{module}", *case.split())


def words_from_python(*arguments):
    environment = {key: os.environ[key] for key in os.environ.keys() - {"TRITON_INTERPRET", "TRITON_PTXAS_PATH"}}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return set(done.stdout.split())


@pytest.mark.parametrize("case", slow_but(EVERY_CASE, *DEFAULT_TIER))
def test_the_block(case):
    gradients = {"moe_dw_up_a", "moe_dw_down_b"} if "adapter" in case else {"moe_dw_up", "moe_dw_down"}
    compiled = compiled_kernels(case)
    assert compiled >= {"moe_sort_place", "moe_up", "moe_down", "moe_dh", "moe_dx"} | gradients
    serialised = [name for name in compiled if name.startswith("serialised:")]
    if (case, serialised) == ("sm_90 hopper gpt-oss pingpong", ["serialised:moe_up"]):
        pytest.xfail("ptxas serialises ping-pong's up product on interleaved weights; no default tile uses it")
    assert serialised == []
    assert [name for name in compiled if name.startswith("spills:")] == []


@pytest.mark.slow
def test_the_fp8_passes():
    assert compiled_kernels("sm_90 hopper") == {"moe_quantise_rows", "moe_dequantise_rows", "moe_quantise_weights"}


@pytest.mark.parametrize("gpu", slow_but(["sm_80", "gfx942"], "sm_80"))
def test_the_router_and_the_row_kernels(gpu):
    assert compiled_kernels(f"{gpu} triton") >= {"moe_route", "moe_route_backward", "moe_group_sums"}


def test_every_packed_format_is_widened_with_stores_of_16_bytes():
    assert compiled_kernels(" ".join(["sm_80", *FORMATS]), "dequantise_cases") == {*FORMATS, "STG.E.128"}


def test_relaunches_and_tapes_launch_just_as_triton_would():
    assert compiled_kernels("", "relaunch_cases") >= {"moe_gather_rows", "moe_sort_place", "moe_up"}


@pytest.mark.skipif(not Path(torch.__file__).with_name("bin").joinpath("ptxas").exists(), reason="torch has no ptxas")
def test_a_kernel_has_one_place_in_the_cache_whether_or_not_inductor_has_compiled_before_it():
    program = """
from tests.kernels.compile_cases import GPUS, compile_for, other_launches
from torch._inductor.runtime import compile_tasks
{}
print(compile_for(GPUS["sm_90"], other_launches(GPUS["sm_90"])[0]).hash)
"""
    first, second = (words_from_python("-c", program.format(x)) for x in ("compile_tasks._set_triton_ptxas_path()", ""))
    assert len(first) == 1
    assert first == second
