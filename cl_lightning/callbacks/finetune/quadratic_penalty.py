"""What EWC, SI and MAS share: a quadratic penalty on each parameter's change, weighted by its importance."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from cl_lightning.finetune import FineTuneModule
from cl_lightning.tasks import Mechanism, Step
from cl_lightning.tasks.previous_run import grown


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def trained(module: FineTuneModule) -> dict[str, Tensor]:
    """Return the network's parameters that are not frozen, by their names in the module."""
    return {name: each for name, each in module.network.named_parameters("network") if each.requires_grad}


def flat_weights(module: FineTuneModule) -> Tensor:
    return flat(trained(module).values())


def mean_over_images(
    module: FineTuneModule, most: int, measure: Callable[[Tensor, float], Tensor], power: int
) -> Tensor:
    """Return the mean of |∂ measure / ∂θ|^power over some of the task's images, one image at a time.

    `measure` takes an image's logits over the classes seen, and a uniform random number that is the image's own.
    """
    inputs, rows, _ = module.data.task_images()
    generator, parameters = module.generator("importance"), list(trained(module).values())
    rows = rows[torch.randperm(len(rows), generator=generator)[:most]]
    draws = list(zip(rows.split(1), torch.rand(len(rows), generator=generator).tolist(), strict=True))
    total = torch.zeros_like(flat(parameters))
    for row, chance in draws[module.ranks.mine]:
        with torch.enable_grad(), module.evaluating():
            value = measure(module(inputs[row].to(module.device))[1][0], chance)
        total += flat(torch.autograd.grad(value, parameters, materialize_grads=True)).abs() ** power
    return module.ranks.all_reduce(total) / len(rows)


class QuadraticPenalty(Mechanism[FineTuneModule]):
    """Adds `weight` × Σᵢ importanceᵢ (θᵢ − anchorᵢ)² to the loss, from the second task on."""

    saved: ClassVar[tuple[str, ...]] = ("importance", "anchor")

    def __init__(self, weight: float) -> None:
        self.weight = float(weight)
        self.importance = self.anchor = torch.zeros(())

    def inherit(self, module: FineTuneModule, state: dict[str, Any]) -> None:
        """The penalty does not apply to the new classes' weights."""
        weights, parameters = cast(Any, module.parent).weights, trained(module)
        self.load_state_dict(state)
        for key in QuadraticPenalty.saved:
            parts = zip(
                state[key].split([weights[name].numel() for name in parameters]), parameters.items(), strict=True
            )
            setattr(self, key, flat(grown(x.view_as(weights[name]), torch.zeros_like(new)) for x, (name, new) in parts))

    def loss(self, module: FineTuneModule, step: Step) -> dict[str, Tensor]:
        if not module.task:
            return {}
        change = flat_weights(module) - self.anchor
        return {type(self).__name__.lower(): self.weight * (self.importance * change.square()).sum()}
