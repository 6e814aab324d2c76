# @package _global_
# Trains adapters on the routed experts, and freezes the rest.
lora:
  rank: 16
  alpha: 32
optimizer:
  lr: 2.0e-4
