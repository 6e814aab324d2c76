# @package _global_
# Llama 4's layer at the size of `tiny`: one routed expert, weighted on its input, beside a shared one.
defaults:
  - /moe/load_loss
  - _self_

model:
  architecture: llama4_text
  config:
    vocab_size: null  # the tokenizer's
    hidden_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 32
    num_local_experts: 8
    num_experts_per_tok: 1
    intermediate_size: 128
    intermediate_size_mlp: 256
optimizer:
  lr: 3.0e-3
