"""What importing and installing the package brings."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_layer_runs_without_triton_and_loads_no_optional_library():
    program = """
import sys
sys.modules["triton"] = None
import torch, moe_layer
assert not {"transformers", "hydra", "wandb", "deepspeed"} & set(sys.modules)
moe_layer.MoELayer(moe_layer.MoEConfig(8, 8, 4, 2))(torch.ones(3, 8)).sum().backward()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_after_an_upgrade_torchs_cache_does_not_serve_the_old_gradient(tmp_path):
    program = """
import torch, moe_layer
x, weight, offsets = torch.ones(2, 4, requires_grad=True), torch.ones(1, 3, 4), torch.tensor([0, 2])
torch.compile(moe_layer.grouped_gemm, fullgraph=True)(x, weight, offsets).sum().backward()
print(x.grad.mean().item())
"""

    def gradient():
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
        return float(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment))

    package = shutil.copytree(ROOT / "moe_layer", tmp_path / "moe_layer")
    assert gradient() == 3
    source = package / "ops" / "reference.py"
    source.write_text(source.read_text().replace("return grad_x, grad_weight,", "return -grad_x, grad_weight,"))
    assert gradient() == -3


def test_threads_and_child_processes_have_the_same_cache_tag():
    """Inductor's workers store the tiles that were chosen under their own tag, and never import the package."""
    program = """
import subprocess, sys, threading, torch, moe_layer
show = "import torch; print(torch.compiler.config.cache_key_tag, flush=True)"
exec(show)
thread = threading.Thread(target=exec, args=(show, {}))
thread.start(), thread.join()
subprocess.run([sys.executable, "-c", f"{show}; import moe_layer; {show}"])
"""
    environment = os.environ | {"TORCH_COMPILE_CACHE_KEY_TAG": "mine"}
    tags = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment, text=True).split("\n")
    assert tags[0].startswith("minemoe_layer-")
    assert tags[1:4] == [tags[0]] * 3
