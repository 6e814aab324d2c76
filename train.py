"""The main job: `torchrun --nproc-per-node N train.py KEY=VALUE ...`. Try `python train.py --help`."""

from moe_layer.train.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
