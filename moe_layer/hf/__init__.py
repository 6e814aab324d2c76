"""Our layer in transformers' models. Importing this registers `experts_implementation="moe_layer"`."""

from transformers.integrations.moe import ExpertsInterface

from moe_layer.hf.backend import experts_forward
from moe_layer.hf.families import register_family
from moe_layer.hf.swapping import swap

__all__ = ["register_family", "swap"]

ExpertsInterface.register("moe_layer", experts_forward)
