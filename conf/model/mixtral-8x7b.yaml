# @package _global_
# Mixtral 8x7B's architecture, to pretrain. Set data.tokenizer.
defaults:
  - /moe/load_loss
  - _self_

model:
  architecture: mixtral
  config:
    vocab_size: 32000
    hidden_size: 4096
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    num_local_experts: 8
    num_experts_per_tok: 2
    intermediate_size: 14336
train:
  steps: 10000
  seq_len: 4096
  global_batch_size: 512
  fallback_micro_batch_size: 1
optimizer:
  warmup_steps: 500
