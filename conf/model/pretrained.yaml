# @package _global_
# What model=OWNER/NAME and model=FOLDER select.
train:
  seq_len: 1024
  fallback_micro_batch_size: 1
optimizer:
  lr: 2.0e-5
