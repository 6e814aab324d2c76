"""How a 16-bit weight keeps the exact value of an fp32 one: the optimizer holds what rounding left over.

A bf16 number is the upper half of an fp32 one, so its remainder is an int16 that is added to the bits. An fp16 weight's
is an fp32 number that is added to the value. Zero is the remainder of a weight that has not been updated. Unlike a
master copy, a remainder cannot bring back a weight that someone has loaded or changed since the last step.
"""

import torch
from torch import Tensor

REMAINDER_DTYPES = {torch.bfloat16: torch.int16, torch.float16: torch.float32}
QUIET_NAN = 0x7FC00000  # every NaN is stored as this one, since rounding could carry out of another's bits


def join_remainder(weight: Tensor, remainder: Tensor) -> Tensor:
    """The fp32 value."""
    if remainder.is_floating_point():
        return weight.float() + remainder
    bits = weight.float().view(torch.int32)
    # A weight that was set to zero may still have a negative remainder, which would make a NaN of its bits.
    low = torch.where(bits << 1 == 0, remainder.clamp(min=0), remainder)
    return (bits + low).view(torch.float32)


def split_remainder_(value: Tensor, weight: Tensor, remainder: Tensor) -> None:
    """Stores the fp32 `value` as its nearest 16-bit number and the rest. In bf16, a tie goes away from zero."""
    if remainder.is_floating_point():
        remainder.copy_(value - weight.copy_(value))
        return
    bits = torch.where(value.isnan(), QUIET_NAN, value.view(torch.int32))
    rounded = (bits + 0x8000) & -0x10000
    weight.copy_(rounded.view(torch.float32))
    remainder.copy_(bits - rounded)
