# @package _global_
# A Qwen3-MoE that two CPU cores train in under a minute.
defaults:
  - /moe/load_loss
  - _self_

model:
  architecture: qwen3_moe
  config:
    vocab_size: null  # the tokenizer's
    hidden_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 32
    num_experts: 8
    num_experts_per_tok: 2
    moe_intermediate_size: 128
    norm_topk_prob: true
train:
  max_seq_len: 2048  # few conversations fit in 128 bytes
optimizer:
  lr: 3.0e-3
