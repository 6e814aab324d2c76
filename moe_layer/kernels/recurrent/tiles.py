"""The one configuration in which each kernel runs. Triton has miscompiled such kernels, so nothing is searched for."""

from typing import NamedTuple

from moe_layer.kernels.runtime.launch import Gpu

_ROOMY = 200 * 1024  # bytes of shared memory


class Tile(NamedTuple):
    block: int  # channels that a program takes at a time
    warps: int
    stages: int

    def options(self, gpu: Gpu) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages if gpu.shared_memory >= _ROOMY else 1}


TILES = {
    "prepare": Tile(128, 4, 1),
    "scan": Tile(64, 4, 2),
    "scan_states": Tile(64, 4, 2),
    "scan_back": Tile(64, 4, 2),
    "pair_gradients": Tile(64, 4, 1),
    "key_gradients": Tile(64, 4, 1),
    "channel_decays": Tile(32, 4, 1),
    "channel_prepare": Tile(32, 4, 3),
    "channel_gradients": Tile(32, 4, 1),
    "convolution": Tile(256, 2, 6),
    "convolution_back": Tile(256, 2, 6),
}
# Mamba-2's kernels hold less, and have room to load further ahead.
WITHOUT_DELTA = dict.fromkeys(("scan_states", "scan_back", "pair_gradients"), Tile(64, 4, 3))
WITHOUT_DELTA["key_gradients"] = Tile(64, 4, 2)
