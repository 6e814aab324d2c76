# @package _global_
# Adds PEFT's adapters on the attention layers.
defaults:
  - experts
  - _self_

lora:
  modules: [self_attn]
