"""What an engine would refuse, found out with no process group and no weights."""

import copy
import importlib.util
from typing import Any

from torch import nn

from moe_layer.train.engines.optimizers import trained_groups
from moe_layer.train.settings.config import Config, flatten


def check_engine(model: nn.Module, config: Config, ranks: int) -> None:
    """`model` is on the meta device, has the job's adapters if it is to have any, and is left as it is."""
    model = copy.deepcopy(model)
    trained_groups(model, config)
    if config.engine.name == "deepspeed":
        settings = deepspeed_config(config, ranks)
        from moe_layer.deepspeed.rules import check_config

        check_config(settings, {}, model)


def deepspeed_config(config: Config, ranks: int) -> dict[str, Any]:
    """DeepSpeed's own config for a job."""
    if importlib.util.find_spec("deepspeed") is None:
        raise ValueError('engine=deepspeed needs DeepSpeed: run `pip install "moe_layer[deepspeed]"`')
    train, extra = config.train, config.engine.config
    assert train.micro_batch_size is not None
    ours: dict[str, Any] = {
        "train_batch_size": train.global_batch_size,
        "train_micro_batch_size_per_gpu": train.micro_batch_size,
        "gradient_accumulation_steps": train.global_batch_size // (train.micro_batch_size * ranks),
        "gradient_clipping": config.optimizer.max_grad_norm or 0.0,
        "bf16": {"enabled": train.precision == "bf16"},
        "zero_optimization": {"stage": config.engine.zero_stage},
        "zero_allow_untested_optimizer": True,
    }
    extra = {"zero_force_ds_cpu_optimizer": False} | extra  # or offloading insists on an optimizer that it compiles
    for key in flatten(extra):
        if key in flatten(ours) or key.split(".")[0] in ("optimizer", "scheduler", "fp16"):
            raise ValueError(f"engine.config.{key} is the trainer's to set, from train.*, optimizer.* and engine.*")
    return extra | {
        key: value | extra.get(key, {}) if isinstance(value, dict) else value for key, value in ours.items()
    }
