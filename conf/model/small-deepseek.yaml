# @package _global_
# DeepSeek-V3's layers at the size of `small`: latent attention, a shared expert, and a selection bias that balances.
defaults:
  - /moe/loss_free
  - _self_

model:
  architecture: deepseek_v3
  config:
    vocab_size: null  # the tokenizer's
    hidden_size: 512
    num_hidden_layers: 5
    first_k_dense_replace: 1
    intermediate_size: 1280
    num_attention_heads: 8
    num_key_value_heads: 8
    q_lora_rank: null
    kv_lora_rank: 128
    qk_nope_head_dim: 48
    qk_rope_head_dim: 16
    v_head_dim: 64
    n_routed_experts: 32
    n_shared_experts: 1
    num_experts_per_tok: 4
    n_group: 1
    topk_group: 1
    moe_intermediate_size: 256
train:
  steps: 600
  seq_len: 512
  global_batch_size: 32
optimizer:
  lr: 1.0e-3
  warmup_steps: 50
