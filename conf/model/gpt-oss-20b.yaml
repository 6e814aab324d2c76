# @package _global_
# gpt-oss-20b's architecture, to pretrain. Set data.tokenizer. For its trained weights use model=openai/gpt-oss-20b.
defaults:
  - /moe/load_loss
  - _self_

model:
  architecture: gpt_oss
  config:
    vocab_size: 201088
    hidden_size: 2880
    num_hidden_layers: 24
    num_attention_heads: 64
    num_key_value_heads: 8
    head_dim: 64
    sliding_window: 128
    num_local_experts: 32
    num_experts_per_tok: 4
    intermediate_size: 2880
train:
  steps: 10000
  seq_len: 4096
  global_batch_size: 512
  fallback_micro_batch_size: 1
optimizer:
  warmup_steps: 500
