# @package _global_
# Nemotron 3 Nano's architecture, to pretrain. Set data.tokenizer.
# For its trained weights use model=nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16.
defaults:
  - /moe/loss_free
  - _self_

model:
  architecture: nemotron_h
  config:
    vocab_size: 131072
    hidden_size: 2688
    hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME  # Mamba-2, experts, attention
    num_attention_heads: 32
    num_key_value_heads: 2
    head_dim: 128
    mamba_num_heads: 64
    mamba_head_dim: 64
    ssm_state_size: 128
    n_groups: 8
    n_routed_experts: 128
    num_experts_per_tok: 6
    intermediate_size: 1856
    moe_intermediate_size: 1856
    moe_shared_expert_intermediate_size: 3712
    routed_scaling_factor: 2.5
    max_position_embeddings: 262144
train:
  steps: 10000
  seq_len: 4096
  global_batch_size: 512
  fallback_micro_batch_size: 1
optimizer:
  warmup_steps: 500
