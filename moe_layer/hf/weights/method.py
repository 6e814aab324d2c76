"""What `model.save_pretrained` does for a model with our experts: it writes what `hf.save_pretrained` does.

transformers' own method would write one rank's shards, leave adapters unmerged under names that nothing reads, and drop
routing options in silence.
"""

from pathlib import Path
from typing import Any

from torch.distributed.tensor import DTensor

from moe_layer.hf.weights.saving import TrainedModel
from moe_layer.lora import save_adapter
from moe_layer.lora.updates import find_updates, has_own_adapters
from moe_layer.nn.packed import packed_experts
from moe_layer.parallel.placement import is_split

# Arguments that only transformers' own method serves, with the values that ask for nothing.
_STOCK_ONLY = {"push_to_hub": False, "variant": None, "save_original_format": True, "distributed_checkpoint": False}


def save_for_transformers(model: Any, given: dict[str, Any]) -> bool:
    """Serves a call of `save_pretrained` that was `given` these arguments. False leaves it to transformers."""
    folder, state = Path(given["save_directory"]), None if is_split(model) else given.get("state_dict")
    if getattr(model, "_hf_peft_config_loaded", False) and not has_own_adapters(model) and not is_split(model):
        return False  # `add_adapter` has made it a model that saves its adapter alone
    tensors = model.parameters() if state is None else state.values()
    together = is_split(model) or any(isinstance(tensor, DTensor) for tensor in tensors)
    if not together and not given.get("is_main_process", True):
        return True
    if getattr(model, "saves_adapter_alone", False):
        save_adapter(model, folder)
        return True
    size = given.get("max_shard_size") or "5GB"
    trained = TrainedModel(model, (), max_shard_size=size, together=together, or_native=True, state=state)
    if asked := [name for name, usual in _STOCK_ONLY.items() if given.get(name, usual) != usual]:
        if together or find_updates(model) or packed_experts(model) or trained.export.obstacle is not None:
            raise ValueError(
                f"save_pretrained cannot take {asked[0]} for this model: leave it out, or use hf.save_pretrained"
            )
        return False
    trained.warn_unless_published(" to hf.save_pretrained")
    trained.save(folder, None)
    return True
