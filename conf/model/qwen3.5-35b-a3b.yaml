# @package _global_
# The language model of Qwen3.5-35B-A3B and Qwen3.6-35B-A3B, to pretrain. Set data.tokenizer.
# For its trained weights use model=Qwen/Qwen3.5-35B-A3B.
defaults:
  - /moe/load_loss
  - _self_

model:
  architecture: qwen3_5_moe_text
  config:
    vocab_size: 248320
    hidden_size: 2048
    num_hidden_layers: 40  # three gated delta nets, then full attention
    num_attention_heads: 16
    num_key_value_heads: 2
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    num_experts: 256
    num_experts_per_tok: 8
    moe_intermediate_size: 512
    shared_expert_intermediate_size: 512
    max_position_embeddings: 262144
    rope_parameters: {rope_type: default, rope_theta: 10000000.0, partial_rotary_factor: 0.25}
train:
  steps: 10000
  seq_len: 4096
  global_batch_size: 512
  fallback_micro_batch_size: 1
optimizer:
  warmup_steps: 500
