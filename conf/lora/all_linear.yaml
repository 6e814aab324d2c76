# @package _global_
# Adds PEFT's adapters on every linear layer but the head.
defaults:
  - experts
  - _self_

lora:
  modules: [all-linear]
