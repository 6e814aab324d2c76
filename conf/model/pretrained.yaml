# @package _global_
# What model=OWNER/NAME and model=FOLDER select: one pass over the data, in sequences that fit its conversations.
train:
  epochs: 1
  seq_len: 1024
  max_seq_len: 32768
  fallback_micro_batch_size: 1
optimizer:
  lr: 2.0e-5
  warmup_steps: 0.05
