"""What importing and installing the package brings."""

import subprocess
import sys
from pathlib import Path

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
