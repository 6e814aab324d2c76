# Balances by an auxiliary loss over the global batch, which does not depend on the layout.
aux_loss_weight: 0.01
aux_loss_scope: global_batch
bias_update_rate: null
