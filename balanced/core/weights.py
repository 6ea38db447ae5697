"""How code outside a strategy gets at the model's whole weights."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor


class Weights:
    """Weights that are whole on every device, so that there is nothing to do. A strategy that shards them overrides it.

    Sharded weights keep their `nn.Parameter` objects, which hold this rank's rows except inside these blocks.
    """

    def collected(self, also: Mapping[str, Tensor] | None = None) -> AbstractContextManager[None]:
        """A block in which rank 0 can read the whole weights. Every rank must enter it.

        `also` has tensors that are sharded like the weights of their names, and are whole in the block too.
        """
        return nullcontext()

    def on_request(self, alone: bool = False) -> AbstractContextManager[Callable[[], None]]:
        """A block with a function that makes this rank's weights whole. Rank 0's changes to them are kept.

        Every rank must enter it, unless this one is `alone` after an error: then the function may refuse.
        """
        return nullcontext(lambda: None)

    def own_part(self, name: str, whole: Tensor) -> Tensor:
        """What this rank holds of a tensor that has the shape of the weight `name`."""
        return whole
