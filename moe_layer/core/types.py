"""The values that every backend takes and gives."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from torch import Tensor

UNGATED = ("relu2", "gelu", "gelu_tanh")
ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh", "clamped_swiglu", "preclamped_swiglu", "postclamped_swiglu", *UNGATED)
CLAMPED_SWIGLU_SLOPE = 1.702
FP8_BLOCK = 128  # values along the depth of a GEMM that share a scale
FP8_LARGEST = 448.0
PLAIN = "plain"  # the format of a weight that is not quantised


@dataclass(frozen=True, eq=False)
class Routing:
    """Which experts each token visits, and with what weights.

    An id outside [0, E) means no work: padding, a dropped pair, an expert held elsewhere.
    """

    expert_ids: Tensor  # [T, K]
    weights: Tensor  # [T, K], fp32
    _: KW_ONLY
    max_pairs: int | None = None  # a bound on the live ids, where the host knows one


class Activation(NamedTuple):
    """What happens between an expert's two GEMMs."""

    name: str = "swiglu"
    limit: float = 7.0  # of the three clamped activations
    interleaved: bool = False  # gate and up alternate, instead of all gates coming first

    @property
    def gated(self) -> bool:
        return self.name not in UNGATED

    def up_width(self, intermediate_size: int) -> int:
        """The outputs of the up projection, which holds the gate too."""
        return 2 * intermediate_size if self.gated else intermediate_size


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


class Weight(NamedTuple):
    """A matrix for each expert, [E, out, in], in the form in which it is stored."""

    data: Tensor  # plain: the matrices, as a transposed view if stored [E, in, out]. Otherwise packed codes
    scales: Tensor | None = None
    outer_scales: Tensor | None = None  # the second level, in formats that have one
    format: str = PLAIN
    unpacked_shape: tuple[int, int, int] | None = None  # where it is not that of `data`

    @property
    def shape(self) -> tuple[int, ...]:
        return self.unpacked_shape or self.data.shape

    def depth_is_contiguous(self, transposed: bool) -> bool:
        """Of the matrices that a GEMM reads, or of their transposes. Packed ones are unpacked row by row."""
        return self.data.stride(1 if transposed else 2) == 1 if self.format == PLAIN else not transposed


class GradDestination(NamedTuple):
    """Backward adds `scale` times a weight's gradient to `total`, in place, and hands autograd none."""

    total: Tensor  # fp32, shaped and strided like the weight
    scale: float = 1.0
    # For a total that lives within one op, and sums its chunks:
    first: bool = False  # it holds nothing yet, so it is overwritten
    last: bool = False  # it is only read, and backward returns the finished gradient


class Projection(NamedTuple):
    """One of an expert's two linear maps: (weight + lora_b · lora_a) · x + bias."""

    weight: Weight
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    fp8: Fp8 | None = None  # in FP8 training, the weight's copy for forward
    fp8_transposed: Fp8 | None = None  # and for dgrad, since FP8 tensor cores cannot transpose
    grad: GradDestination | None = None


class ExpertWeights(NamedTuple):
    up: Projection  # [E, 2I, H], or [E, I, H] without a gate
    down: Projection  # [E, H, I]

    @property
    def in_fp8(self) -> bool:
        return self.down.fp8_transposed is not None


class ExpertOptions(NamedTuple):
    """A call's settings. All are scalars, so that a `torch.library` schema can be made from this list."""

    activation_name: str
    activation_limit: float
    interleaved: bool
    pre_mul: bool
    backend: str
    rows: int  # a bound on the live pairs, which sizes the buffers
    kept_rows: int  # backward keeps the pre-activation of so many, and computes that of the others again

    @property
    def activation(self) -> Activation:
        return Activation(self.activation_name, self.activation_limit, self.interleaved)


class ExpertsCall(NamedTuple):
    """One call of the fused experts, checked and ready for a backend."""

    x: Tensor  # [T, H], in the dtype of the GEMMs
    expert_ids: Tensor  # [T, K]
    routing_weights: Tensor  # [T, K], fp32
    experts: ExpertWeights
    options: ExpertOptions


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

    @staticmethod
    def largest(top_k: int) -> "ChoiceRule":
        """The largest logits, weighted by their softmax over all experts."""
        return ChoiceRule(top_k, False, False, False, 1.0, 1, 1, skip_padding=False)


class LogitTransform(NamedTuple):
    """What a model does to its head's output x: softcap · tanh(scale · x / softcap) / temperature."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        x = x if self.scale == 1 else x * self.scale
        x = x if self.softcap is None else (x / self.softcap).tanh() * self.softcap
        return x if self.temperature == 1 else x / self.temperature
