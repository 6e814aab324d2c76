import gc
import importlib.util
import os
import sys

import pytest
import torch

from tests.interpreter import patch_once_per_launch, round_fp8_as_hardware_does

# Set before anything imports Triton or wandb.
if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"
    patch_once_per_launch()
    round_fp8_as_hardware_does()
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo")
torch.set_num_threads(1)  # the tests run side by side


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tier")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _gpu_memory_goes_back():
    """Tests that run side by side share one card."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**29:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _no_tapes_from_other_tests():
    """They would outlive a test's change of tiles or GPUs."""
    if replay := sys.modules.get("moe_layer.kernels.runtime.taped"):
        replay.history_of.cache_clear()
