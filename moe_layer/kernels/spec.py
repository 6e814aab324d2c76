"""The values that every backend takes and gives."""

from typing import NamedTuple

from torch import Tensor

ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh", "clamped_swiglu", "relu2")
CLAMPED_SWIGLU_SLOPE = 1.702
FP8_BLOCK = 128  # values along the depth of a product that share a scale
FP8_LARGEST = 448.0


class Activation(NamedTuple):
    """What happens between an expert's two products."""

    name: str = "swiglu"
    limit: float = 7.0  # clamped_swiglu alone reads it
    interleaved: bool = False  # gate and up alternate, instead of all gates coming first

    @property
    def gated(self) -> bool:
        return self.name != "relu2"


class Adapter(NamedTuple):
    """Low-rank updates: each expert computes as if its matrix were W + B·A. Never stored transposed."""

    up_a: Tensor  # [E, r, H]
    up_b: Tensor  # [E, 2I, r], rows in the order of the gate and up matrix's
    down_a: Tensor  # [E, r, I]
    down_b: Tensor  # [E, H, r]


class Fp8(NamedTuple):
    """Rows or matrices in e4m3, and an fp32 scale for each of their blocks."""

    values: Tensor
    scales: Tensor


class ExpertWeights(NamedTuple):
    """All experts' parameters. A matrix stored as [E, in, out] comes as a transposed view."""

    up: Tensor  # [E, 2I, H], or [E, I, H] without a gate
    down: Tensor  # [E, H, I]
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    up_a: Tensor | None = None  # an `Adapter`, flattened
    up_b: Tensor | None = None
    down_a: Tensor | None = None
    down_b: Tensor | None = None
    up_values: Tensor | None = None  # in FP8, each product over rows has an `Fp8` of its own, flattened
    up_scales: Tensor | None = None
    down_values: Tensor | None = None
    down_scales: Tensor | None = None
    dh_values: Tensor | None = None  # down, transposed
    dh_scales: Tensor | None = None
    dx_values: Tensor | None = None  # up, transposed
    dx_scales: Tensor | None = None

    @property
    def in_fp8(self) -> bool:
        return self.dh_values is not None

    def fp8(self, product: str) -> Fp8:
        return Fp8(getattr(self, f"{product}_values"), getattr(self, f"{product}_scales"))


class Permutation(NamedTuple):
    """The token-expert pairs in expert order. Token t's slot k is pair t·K + k.

    With ids [[2, 0], [-1, 2]] and E = 3: offsets [0, 1, 1, 3], pair_of_row [1, 0, 3, -1] and
    row_of_pair [[1, 0], [-1, 2]]. All three are int32.
    """

    offsets: Tensor  # [E + 1]: expert e owns rows offsets[e] to offsets[e + 1]
    pair_of_row: Tensor  # [R]: -1 from offsets[E] on
    row_of_pair: Tensor  # [T, K]: negative where the pair has no row


class Choice(NamedTuple):
    """The experts that tokens chose, with sums over the real tokens of each of S equal segments."""

    expert_ids: Tensor  # [T, K], int64
    weights: Tensor  # [T, K]
    load: Tensor  # [S, E], int64: pairs per expert
    probability: Tensor  # [S, E]: each token's scores, normalised to sum to 1
    squared_logsumexp: Tensor  # [S]
    entropy: Tensor  # [S], carries no gradient


class ChoiceRule(NamedTuple):
    """How logits become a `Choice`. `MoEConfig` describes the options."""

    top_k: int
    sigmoid: bool
    choose_on_scores: bool
    normalize: bool
    scale: float
    num_groups: int
    top_groups: int
    skip_padding: bool
