"""LoRA on the routed experts, and adapters in PEFT's format."""

from moe_layer.lora.adding import add_lora, load_adapter
from moe_layer.lora.files import save_adapter

__all__ = ["add_lora", "load_adapter", "save_adapter"]
