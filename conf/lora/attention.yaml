# @package _global_
# Trains adapters on the attention layers alone. The experts stay frozen.
defaults:
  - experts
  - _self_

lora:
  experts: false
  modules: [self_attn]
