"""The trainer: `torchrun -m moe_layer.train`. Its interface is the command line, which `docs/training.md` describes."""
