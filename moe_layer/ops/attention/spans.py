"""Which keys each query of a packed row sees.

Whether a layer is global, sliding or chunked, a query sees one span of keys, which ends at the query itself. So the
start of each span is the whole mask: query q sees the keys from `starts[q]` to q. `starts` is int32 [B, S], and never
falls along a row. Padding has `starts[q] == q + 1`, and sees nothing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def span_starts(position_ids: Tensor, *, window: int | None = None, chunk: int | None = None) -> Tensor:
    """A document lasts while `position_ids` rise by one. Chunks count from position 0. Windows include the query."""
    index = torch.arange(position_ids.shape[1], device=position_ids.device)
    begins = position_ids != F.pad(position_ids, (1, 0))[:, :-1] + 1
    if chunk is not None:
        begins = begins | (position_ids % chunk == 0)
    starts = (index * begins).cummax(1).values
    if window is not None:
        starts = starts.maximum(index - (window - 1))
    return starts.int()
