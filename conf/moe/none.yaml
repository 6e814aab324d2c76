# Turns off the balancing that a model preset comes with.
aux_loss_weight: null
aux_loss_scope: null
bias_update_rate: null
