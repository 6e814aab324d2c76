# Balances by a selection bias. Architectures with DeepSeek-V3's router, such as GLM-4-MoE, can export one.
aux_loss_weight: null
aux_loss_scope: null
bias_update_rate: 0.001
