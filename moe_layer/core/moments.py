"""How the lean optimizer holds both of AdamW's moments in one int16.

    bits 15 to 9    a signed code c: the first moment is RATIO_UNIT · c · |c| times the root of the second
    bits 8 to 0     the second moment, as a float with 7 bits of exponent and 2 of mantissa

The first moment never exceeds a few times the root of the second, so neither needs a scale beside it. Each element
stands alone, and the state can be sharded and moved like its parameter. Zero is the state before the first step.
"""

SQUARE_BITS = 9
LARGEST_CODE = 63
RATIO_UNIT = 8 / LARGEST_CODE**2  # with betas of 0.9 and 0.999 the ratio can reach 7.3
DROPPED_BITS = 21  # of an fp32's mantissa
SMALLEST_SQUARE = (127 - 104) << 23  # the bits of 2⁻¹⁰⁴, for which the code is 0. The largest is 1.75 · 2²³
LARGEST_BETAS = (0.95, 0.999)  # slower averages would hold more rounding noise than signal
HASH_FACTORS = (0x21F0AAAD, 0x735A2D97)  # of the multiply-xorshift hash that decides how an element is rounded
