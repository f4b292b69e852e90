"""The processes of one run, and all that passes between them but gradients. With one process, nothing does."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cl_lightning.utils.errors import InputError, SharedError

NUMBERS_AT_ONCE = 2**24  # so that a large table takes little of an accelerator's memory on its way


@dataclass(frozen=True)
class Ranks:
    """All ranks must call the same methods in the same order."""

    rank: int = 0
    count: int = 1
    device: torch.device = field(default=torch.device("cpu"))

    @classmethod
    def of(cls, trainer: Any) -> Ranks:
        return cls(trainer.global_rank, trainer.world_size, trainer.strategy.root_device) if trainer else cls()

    @property
    def mine(self) -> slice:
        """This rank's rows of anything that all ranks have."""
        return slice(self.rank, None, self.count)

    def all_gather_object[Value](self, value: Value) -> list[Value]:
        """Return each rank's `value`. If a rank has failed inside `together` instead, raise its error."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        if errors := [each for each in values if isinstance(each, SharedError)]:
            raise errors[0]
        return values

    def all_gather_list[Value](self, mine: list[Value]) -> list[Value]:
        """Return the whole list, of which each rank has `mine`."""
        parts = self.all_gather_object(mine)
        whole: list[Any] = [None] * sum(map(len, parts))
        for rank, part in enumerate(parts):
            whole[rank :: self.count] = part
        return whole

    def demand_same(self, what: str, value: object) -> None:
        """Refuse nodes whose own disks or commands gave them different things."""
        first, *others = self.all_gather_object(value)
        if any(other != first for other in others):
            raise SharedError(f"The nodes do not all have the same {what}.")

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make bad input on any rank an error on all, so that none is left waiting.

        Inside, call `all_gather_object` between anything that may fail and any exchange of tensors.
        """
        try:
            yield
        except InputError as error:
            if self.count > 1 and not isinstance(error, SharedError):
                self.all_gather_object(SharedError(str(error)))
            raise
        self.all_gather_object(None)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Add up all ranks' `x`."""
        if self.count == 1:
            return x
        dist.all_reduce(total := x.to(self.device, copy=True))
        return total.to(x.device)

    @torch.no_grad()
    def broadcast(self, source: int, tensors: Iterable[Tensor]) -> None:
        """Overwrite tensors by the `source` rank's."""
        for tensor in filter(Tensor.numel, tensors) if self.count > 1 else ():
            dist.broadcast(buffer := tensor.to(self.device).contiguous(), source)
            tensor.copy_(buffer)

    def all_gather_into(self, table: Tensor) -> None:
        """Fill in the other ranks' rows of a matrix, in which each has filled in its own."""
        for source in range(self.count):
            self.broadcast(source, table[source :: self.count].split(max(1, NUMBERS_AT_ONCE // table.shape[1])))

    def all_gather(self, part: Tensor, rows: int) -> Tensor:
        """Return the whole matrix, of which `part` is `mine`.

        If all ranks take the same loss of it, DDP's average of their gradients is that loss's gradient.
        """
        if self.count == 1:
            return part
        whole = part.new_empty(rows, part.shape[1])
        whole[self.mine] = part.detach()
        self.all_gather_into(whole)
        whole[self.mine] = part + (self.count - 1) * (part - part.detach())
        return whole


ALONE = Ranks()
