"""The experts' forward and backward, as six GEMMs. With s the routing weight and x̃, dỹ the gathered rows:

    up       h = x̃·W1ᵀ, a = act(h)          dh       da = dỹ·W2, ds = ⟨da, a⟩, dh = act′(h)·s·da, a′ = s·a
    down     y = combine(a·W2ᵀ, s)          dw_down  dW2 = dỹᵀ·a′
                                            dx       dx = combine(dh·W1)
                                            dw_up    dW1 = dhᵀ·x̃

With pre_mul, a = act(s·h) and nothing after it is weighted. Backward keeps the pre-activation h and the indices, and no
[T·K, H] tensor; that idea is from the SonicMoE paper (arXiv 2512.14080). It needs nothing of the down GEMM, so where h
is not kept, only the up GEMM runs again. An adapter adds narrow GEMMs, and a tail to the four that run over rows. In
FP8 those four take quantised operands, and up quantises its result for down.
"""

from collections.abc import Callable, Set
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layer.core.types import ExpertsCall, Fp8, GradDestination, Permutation, Projection
from moe_layer.kernels.dequantise import run_on_weight
from moe_layer.kernels.gemm.plan import Extras, Gemm, Tail, scale_parts
from moe_layer.kernels.gemm.schedule import Groups
from moe_layer.kernels.quantise import dequantise_rows, empty_rows, quantise_rows, round_rows
from moe_layer.kernels.rows import combine, combine_sparse, group_sums, pair_dots, pair_sums

Run = Callable[[Gemm], None]


class Remote(NamedTuple):
    """Says that the tokens are those of several ranks, so that most of their pairs are for experts held elsewhere."""

    usual_rows: int  # live pairs when the ranks are evenly loaded
    spare_sms: int  # left to the collectives that run meanwhile
    fp8_x: Fp8 | None = None  # the tokens as they arrived; `x` then only gives the dtype


class _Rows(NamedTuple):
    """The left operand of a GEMM: rows in expert order, or tokens with the pair of each row."""

    values: Tensor
    gather: Tensor | None = None
    top_k: int = 1


class ExpertsPass:
    """One call's forward or backward. All its tensors but the two weights are contiguous, and in the GEMMs' dtype."""

    def __init__(self, call: ExpertsCall, permutation: Permutation, run: Run, remote: Remote | None = None) -> None:
        self.x, self.expert_ids, self.routing_weights, (self.up, self.down), self.options = call
        self.permutation, self.run, self.remote, self.fp8 = permutation, run, remote, call.experts.in_fp8
        self.R, self.K = permutation.pair_of_row.shape[0], call.routing_weights.shape[1]
        E, self.H, self.I = self.down.weight.shape
        self.width, self.activation = self.up.weight.shape[1], self.options.activation
        usual_rows, spare_sms, self.fp8_x = remote or Remote(self.R, 0)
        self.groups = Groups(permutation.offsets, self.R, usual_rows // E, spare_sms=spare_sms)

    def forward(self) -> tuple[Tensor, Tensor]:
        """The tokens' results, and the pre-activation of the rows that are kept."""
        kept_rows = min(self.options.kept_rows, self.R)
        hidden = self.x.new_empty(kept_rows, self.width)
        a = empty_rows(self.x, self.R, self.I) if self.fp8 else self.x.new_empty(self.R, self.I)
        up = self._up_gemm(a)
        if kept_rows > 0:
            self._project(up._replace(groups=self.groups.within_rows(0, kept_rows), hidden=hidden), self.up)
        if kept_rows < self.R:
            self._project(up._replace(groups=self.groups.within_rows(kept_rows, self.R)), self.up)
        tail = None if isinstance(a, Fp8) else self._tail("down", _Rows(a), self.down.lora_a, self.down.lora_b)
        down = self._gemm("down", "linear", a, Extras(bias=self.down.bias), tail=tail)
        return self._to_tokens(down, self.down, None if self.options.pre_mul else self.routing_weights), hidden

    def backward(
        self,
        hidden: Tensor,
        dy: Tensor | Callable[[], Tensor],
        wanted: Set[str],
        send_dx: Callable[[Tensor], None] | None = None,
    ) -> dict[str, Tensor]:
        """The `wanted` gradients, but for those that have a destination. A `dy` that is still on its way is a function.

        Each buffer is freed before the next large one is made. With `send_dx`, dx comes first instead and is handed
        to it, so that the weight-gradient GEMMs hide its exchange.
        """
        offsets, pair_of_row, _ = self.permutation
        pre_mul, grads = self.options.pre_mul, {}
        dh = self.x.new_empty(self.R, self.width) if wanted & {"x", "up", "up_bias", "up_a", "up_b"} else None
        saved = self._pre_activations(hidden, dh) if wanted - {"down_bias"} else []
        dy = dy() if callable(dy) else dy
        if "down_bias" in wanted:
            grads["down_bias"] = group_sums(dy, offsets, pair_of_row, self.K, None if pre_mul else self.routing_weights)
        if not wanted - {"down_bias"}:
            return grads

        dy_rows = _Rows(dy, pair_of_row, self.K)
        down_tail = self._tail("dh", dy_rows, _transpose(self.down.lora_b), _transpose(self.down.lora_a))
        a, scale_grad = self._through_activation(saved, dy, dh, down_tail, wanted)
        del saved
        if scale_grad is not None:
            grads["routing_weights"] = self._routing_weights_grad(scale_grad, dy)
        if a is not None and (send_dx is None or dh is None):
            grads |= self._weight_grads("down", self.down, _Rows(a), dy_rows, down_tail, wanted)
            a = None
        if dh is None:
            return grads

        if "up_bias" in wanted:
            grads["up_bias"] = group_sums(dh, offsets)
        if pre_mul and self.up.bias is not None:
            dh *= self.routing_weights.flatten()[pair_of_row, None]
        up_tail = self._tail("dx", _Rows(dh), _transpose(self.up.lora_b), _transpose(self.up.lora_a))
        if "x" in wanted:
            # In FP8, dh gets a pass of its own: its epilogue has no registers to spare for quantising.
            rows = quantise_rows(dh, offsets[-1:] if self.remote else None) if self.fp8 else dh
            dx = self._to_tokens(self._gemm("dx", "linear", rows, tail=up_tail), self.up, None, transposed=True)
            del rows
            if send_dx is None:
                grads["x"] = dx
            else:
                send_dx(dx)
        if a is not None:
            grads |= self._weight_grads("down", self.down, _Rows(a), dy_rows, down_tail, wanted)
        if wanted & {"up", "up_a", "up_b"}:
            x_rows = _Rows(self._multiplied_x(), pair_of_row, self.K)
            grads |= self._weight_grads("up", self.up, x_rows, _Rows(dh), up_tail, wanted)
        return grads

    def _up_gemm(self, a: Tensor | Fp8 | None) -> Gemm:
        pair_of_row = self.permutation.pair_of_row
        extras = Extras(gather=pair_of_row, bias=self.up.bias)
        if self.options.pre_mul:
            extras = extras._replace(pair_of_row=pair_of_row, scale=self.routing_weights)
        tail = self._tail("up", _Rows(self.x, pair_of_row, self.K), self.up.lora_a, self.up.lora_b)
        x = (self.fp8_x or quantise_rows(self.x)) if self.fp8 else self.x
        if isinstance(a, Fp8):
            return self._gemm("up", "activate", x, extras._replace(quantised_scales=a.scales), None, tail, a.values)
        return self._gemm("up", "activate", x, extras, a, tail)

    def _pre_activations(self, hidden: Tensor, dh: Tensor | None) -> list[tuple[Tensor, Groups]]:
        """What forward kept, and the rest from the up GEMM run again, each with the rows that it is for."""
        R, kept_rows = self.R, hidden.shape[0]
        saved = [(hidden, self.groups.within_rows(0, kept_rows))] if kept_rows > 0 else []
        if kept_rows < R:
            rest = self.groups.within_rows(kept_rows, R)
            # A tile reads its pre-activation before it writes its dh to the same place, unless dh is interleaved.
            again = self.x.new_empty(R, self.width) if dh is None or self.options.interleaved else dh
            self._project(self._up_gemm(None)._replace(groups=rest, hidden=again), self.up)
            saved.append((again, rest))
        return saved

    def _through_activation(
        self, saved: list[tuple[Tensor, Groups]], dy: Tensor, dh: Tensor | None, tail: Tail | None, wanted: Set[str]
    ) -> tuple[Tensor | None, Tensor | None]:
        """Fills `dh`, and returns a′ and the parts of ds, each if something needs it."""
        R, pair_of_row = self.R, self.permutation.pair_of_row
        a = dy.new_empty(R, self.I) if wanted & {"down", "down_a", "down_b"} else None
        parts = self.routing_weights.new_empty(R, scale_parts(self.I)) if "routing_weights" in wanted else None
        extras = Extras(pair_of_row, None, self.up.bias, pair_of_row, self.routing_weights, None, parts)
        rows = quantise_rows(dy, None, self.permutation.row_of_pair if self.remote else None) if self.fp8 else dy
        gemm = self._gemm("dh", "activation_grad", rows, extras, a, tail)
        for hidden, groups in saved:
            part = gemm._replace(groups=groups, hidden=dh, extras=gemm.extras._replace(saved=hidden))
            self._project(part, self.down, transposed=True)
        return a, parts

    def _routing_weights_grad(self, parts: Tensor, dy: Tensor) -> Tensor:
        row_of_pair = self.permutation.row_of_pair
        grad = pair_sums(parts, row_of_pair)
        if self.down.bias is not None and not self.options.pre_mul:
            grad += pair_dots(dy, self.down.bias, self.expert_ids.where(row_of_pair >= 0, -1))
        return grad

    def _multiplied_x(self) -> Tensor:
        """What forward multiplied: in FP8 the rounded tokens, which are all that arrives from another rank."""
        if not self.fp8:
            return self.x
        if self.fp8_x is None:
            return round_rows(self.x)
        return dequantise_rows(self.fp8_x, self.x.dtype, self.permutation.row_of_pair)

    def _weight_grads(
        self, name: str, projection: Projection, inputs: _Rows, grad: _Rows, tail: Tail | None, wanted: Set[str]
    ) -> dict[str, Tensor]:
        """The gradients of one projection's W, A and B, from the rows that it took and the gradient of its result."""
        grads = {}

        def outer(of: str, out: Tensor, first: _Rows, second: Tensor, to: GradDestination | None = None) -> None:
            """A gathered operand must be the first, so the gradient is written transposed if that is the input."""
            out, extras = out.mT if first is inputs else out, Extras(first.gather)
            gemm = Gemm(f"dw_{of}", "weight_grad", self.groups, first.values, second, out, extras, first.top_k)
            if to is not None and to.last:
                gemm = gemm._replace(extras=extras._replace(earlier=to.total))
            elif to is not None:
                gemm = gemm._replace(accumulate=to.scale, unset=to.first)
            self.run(gemm)

        if name in wanted:
            operands = (inputs, grad.values) if inputs.gather is not None else (grad, inputs.values)
            if projection.grad is None or projection.grad.last:
                grads[name] = empty_gradient(projection.weight.data)
                outer(name, grads[name], *operands, projection.grad)
            else:
                outer(name, projection.grad.total, *operands, projection.grad)
        if tail is not None and projection.lora_a is not None and projection.lora_b is not None:
            if (key := f"{name}_a") in wanted:
                grads[key] = empty_gradient(projection.lora_a)
                outer(key, grads[key], inputs, tail.a)
            if (key := f"{name}_b") in wanted:
                grads[key] = empty_gradient(projection.lora_b)
                outer(key, grads[key], grad, self._narrowed(name, inputs, projection.lora_a))
        return grads

    def _gemm(
        self,
        name: str,
        kind: str,
        rows: Tensor | Fp8,
        extras: Extras = Extras(),  # noqa: B008  (immutable)
        out: Tensor | None = None,
        tail: Tail | None = None,
        quantised: Tensor | None = None,
    ) -> Gemm:
        """A GEMM over rows, which `_project` gives its weight."""
        if isinstance(rows, Fp8):
            extras, rows = extras._replace(a_scales=rows.scales), rows.values
        top_k = 1 if extras.gather is None else self.K
        gemm = Gemm(name, kind, self.groups, rows, rows, out, extras, top_k, tail=tail, quantised=quantised)
        return gemm if kind == "linear" else gemm._replace(activation=self.activation, pre_mul=self.options.pre_mul)

    def _project(self, gemm: Gemm, projection: Projection, *, transposed: bool = False) -> None:
        if (copy := projection.fp8_transposed if transposed else projection.fp8) is not None:
            self.run(gemm._replace(b=copy.values, extras=gemm.extras._replace(b_scales=copy.scales)))
            return
        if gemm.tail is not None:  # it shares the main loop's buffers, so it must be laid out as the weight is
            along_depth = projection.weight.depth_is_contiguous(transposed)
            second = gemm.tail.b.contiguous() if along_depth else gemm.tail.b.mT.contiguous().mT
            gemm = gemm._replace(tail=Tail(gemm.tail.a, second))
        run_on_weight(gemm, projection.weight, transposed, self.run)

    def _tail(self, name: str, rows: _Rows, first: Tensor | None, second: Tensor | None) -> Tail | None:
        """What makes a GEMM act as if its weight were W + second · first."""
        return None if first is None or second is None else Tail(self._narrowed(name, rows, first), second)

    def _narrowed(self, name: str, rows: _Rows, matrices: Tensor) -> Tensor:
        """`rows` times [E, r, depth] matrices."""
        out, extras = rows.values.new_empty(self.R, matrices.shape[1]), Extras(rows.gather)
        self.run(Gemm(f"{name}_narrow", "linear", self.groups, rows.values, matrices, out, extras, rows.top_k))
        return out

    def _to_tokens(self, gemm: Gemm, projection: Projection, scale: Tensor | None, transposed: bool = False) -> Tensor:
        """Runs a GEMM whose rows are then summed by token. Remote tokens that have no row here are not written."""
        _, pair_of_row, row_of_pair = self.permutation
        T = row_of_pair.shape[0]
        if self.K == 1 and self.R == T:  # nothing to sum, and no pair without room: write straight to the token's row
            out = (self.x.new_empty if self.remote else self.x.new_zeros)((T, self.H))
            extras = gemm.extras._replace(scatter=pair_of_row, pair_of_row=pair_of_row, scale=scale)
            self._project(gemm._replace(out=out, extras=extras), projection, transposed=transposed)
            return out
        rows = self.x.new_empty(self.R, self.H)
        self._project(gemm._replace(out=rows), projection, transposed=transposed)
        return (combine_sparse if self.remote else combine)(rows, row_of_pair, scale)


def _transpose(matrices: Tensor | None) -> Tensor | None:
    return None if matrices is None else matrices.mT


def empty_gradient(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Dense, and transposed if `weight` is, so that autograd can take it without a copy."""
    _, M, N = weight.shape
    return weight.new_empty_strided(
        weight.shape, (M * N, 1, M) if weight.stride(1) == 1 else (M * N, N, 1), dtype=dtype
    )
