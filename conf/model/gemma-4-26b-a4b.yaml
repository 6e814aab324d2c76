# @package _global_
# The language model of Gemma 4 26B-A4B, to pretrain. Set data.tokenizer.
# For its trained weights use model=google/gemma-4-26B-A4B.
defaults:
  - /moe/load_loss
  - _self_

model:
  architecture: gemma4_text
  config:
    vocab_size: 262144
    hidden_size: 2816
    num_hidden_layers: 30  # five with a sliding window, then full attention
    intermediate_size: 2112
    num_attention_heads: 16  # of 256 in a sliding window, and of 512 in full attention
    num_key_value_heads: 8
    num_global_key_value_heads: 2
    attention_k_eq_v: true
    sliding_window: 1024
    hidden_size_per_layer_input: 0
    enable_moe_block: true
    num_experts: 128
    top_k_experts: 8
    moe_intermediate_size: 704
    final_logit_softcapping: 30.0
    max_position_embeddings: 262144
train:
  steps: 10000
  seq_len: 4096
  global_batch_size: 512
  fallback_micro_batch_size: 1
optimizer:
  warmup_steps: 500
