"""Where the routed experts' parameters live. `moe_layer.parallel` has the placements across ranks."""

from torch import Tensor, nn


class Placement:
    """Where the routed experts' parameters live: by default, whole and on this rank."""

    takes_additions = True

    def place(self, addition: nn.Module) -> None:
        """Shards a new module, whose parameters are stacked over all E experts, as the experts are."""

    def operand(self, parameter: Tensor, *, cast: bool = True) -> Tensor:
        """This rank's experts, as the kernels take them."""
        return parameter

    def stored(self, parameter: Tensor) -> Tensor:
        """The same, never cast: for packed codes and their scales."""
        return parameter

    def local_part(self, parameter: Tensor) -> tuple[Tensor, tuple[slice, ...]]:
        """What this rank stores of a parameter, and where that lies in the tensor of all E experts."""
        return parameter, tuple(slice(0, size) for size in parameter.shape)
