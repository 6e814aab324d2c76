# @package _global_
# GLM-4.7-Flash's architecture, to pretrain. Set data.tokenizer.
# For its trained weights use model=zai-org/GLM-4.7-Flash.
defaults:
  - /moe/loss_free
  - _self_

model:
  architecture: glm4_moe_lite
  config:
    vocab_size: 154880
    hidden_size: 2048
    num_hidden_layers: 47  # the first is dense
    intermediate_size: 10240
    num_attention_heads: 20
    num_key_value_heads: 20
    q_lora_rank: 768
    kv_lora_rank: 512
    qk_nope_head_dim: 192
    qk_rope_head_dim: 64
    v_head_dim: 256
    n_routed_experts: 64
    n_shared_experts: 1
    num_experts_per_tok: 4
    moe_intermediate_size: 1536
    routed_scaling_factor: 1.8
    max_position_embeddings: 202752
    rope_parameters: {rope_type: default, rope_theta: 1000000.0}
train:
  steps: 10000
  seq_len: 4096
  global_batch_size: 512
  fallback_micro_batch_size: 1
optimizer:
  warmup_steps: 500
