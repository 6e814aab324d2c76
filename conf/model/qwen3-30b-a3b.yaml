# @package _global_
# Qwen3-30B-A3B's architecture, to pretrain. Set data.tokenizer. For its trained weights use model=Qwen/Qwen3-30B-A3B.
defaults:
  - /moe/load_loss
  - _self_

model:
  architecture: qwen3_moe
  config:
    vocab_size: 151936
    hidden_size: 2048
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
    norm_topk_prob: true
    max_position_embeddings: 40960
    rope_parameters: {rope_type: default, rope_theta: 1000000.0}
train:
  steps: 10000
  seq_len: 4096
  global_batch_size: 512
  fallback_micro_batch_size: 1
optimizer:
  warmup_steps: 500
