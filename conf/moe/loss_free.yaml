# Balances by a selection bias. Of the stock architectures, DeepSeek-V3 and GLM-4-MoE can hold one.
bias_update_rate: 0.001
