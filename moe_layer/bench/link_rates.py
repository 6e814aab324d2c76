"""How long NCCL's collectives take between the eight H100s of a node."""

from typing import Literal

import numpy as np

Collective = Literal["all-gather", "all-to-all"]

# NVIDIA's tables from nccl-tests, with no cap on channels: GB/s that each GPU sends, by the size of the result.
_MIB = np.array([32, 64, 128, 256, 512])
_RATES = {"all-gather": np.array([234, 282, 299, 322, 335]), "all-to-all": np.array([235, 265, 292, 307, 315])}
_SENT_BYTES = _MIB * 2**20 * 7 / 8

NODE_LINK = 1e9 * float(_RATES["all-to-all"][-1])  # bytes a second, for large messages


def link_seconds(collective: Collective, sent_bytes: int) -> float:
    """Beyond the table the rate stays. Below it, the line through its first two times goes on, with a latency."""
    seconds = _SENT_BYTES / (1e9 * _RATES[collective])
    if sent_bytes >= _SENT_BYTES[-1]:
        return float(seconds[-1] * sent_bytes / _SENT_BYTES[-1])
    if sent_bytes >= _SENT_BYTES[0]:
        return float(np.interp(sent_bytes, _SENT_BYTES, seconds))
    return float(seconds[0] - (seconds[1] - seconds[0]) * (1 - sent_bytes / _SENT_BYTES[0]))
