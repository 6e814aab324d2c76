# @package _global_
# A Qwen3-MoE for minutes on one GPU.
defaults:
  - /moe/load_loss
  - _self_

model:
  architecture: qwen3_moe
  config:
    vocab_size: null  # the tokenizer's
    hidden_size: 512
    num_hidden_layers: 4
    num_attention_heads: 8
    num_key_value_heads: 4
    head_dim: 64
    num_experts: 32
    num_experts_per_tok: 4
    moe_intermediate_size: 256
    norm_topk_prob: true
train:
  steps: 600
  seq_len: 512
  global_batch_size: 32
optimizer:
  lr: 1.0e-3
  warmup_steps: 50
