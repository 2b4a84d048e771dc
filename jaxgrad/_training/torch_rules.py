"""The update rules of torch.optim's SGD, Adam, AdamW and RMSprop.

A rule is the record of a group's numbers at one step, and those are data. Only the options that add
an array to the state, `amsgrad` and `centered`, are part of a program.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxgrad._base.types import Array, External, Leaves, Params
from jaxgrad._training.optimizer import Slope

Group: TypeAlias = Mapping[str, External]
"""One of an optimizer's `param_groups`."""
Moments: TypeAlias = dict[str, Array]
"""A parameter's arrays in the optimizer's state, by PyTorch's names."""
Number: TypeAlias = External
"""A float on the host. In a program, an array with an entry for each parameter, or one of them."""


class SGD(NamedTuple):
    rate: Number
    sign: Number
    l2: Number
    momentum: Number
    dampening: Number
    nesterov: Number

    @classmethod
    def of(cls, group: Group) -> Self:
        return cls(*_common(group), group["momentum"], group["dampening"], group["nesterov"])

    @staticmethod
    def moments(group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",)

    def counted(self, counts: Array) -> tuple[Self, Array]:
        """It counts the steps with momentum, since the first of them is not dampened."""
        dampening = jnp.where(counts == 0, 0, self.dampening)
        return self._replace(dampening=dampening), counts + (self.momentum != 0)

    def step(self, gradient: Array, param: Array, moments: Moments) -> tuple[Array, Moments]:
        gradient, before = self.sign * gradient + self.l2 * param, moments["momentum_buffer"]
        buffer = self.momentum * before + (1 - self.dampening) * gradient
        direction = jnp.where(self.nesterov != 0, gradient + self.momentum * buffer, buffer)
        has_momentum = self.momentum != 0
        update = -self.rate * jnp.where(has_momentum, direction, gradient)
        return update, {"momentum_buffer": jnp.where(has_momentum, buffer, before)}


class Adam(NamedTuple):
    rate: Number
    sign: Number
    l2: Number
    shrinkage: Number
    """The share of a parameter that AdamW's decay takes away."""
    eps: Number
    gain: Number
    """1 - beta1. Subtracting in float32 would leave 1 - 0.999 only four digits."""
    square_gain: Number

    @classmethod
    def of(cls, group: Group) -> Self:
        rate, sign, decay = _common(group)
        l2, shrinkage = (0, rate * decay) if group["decoupled_weight_decay"] else (decay, 0)
        beta1, beta2 = group["betas"]
        return cls(rate, sign, l2, shrinkage, group["eps"], 1 - float(beta1), 1 - float(beta2))

    @staticmethod
    def moments(group: Group) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])

    def counted(self, counts: Array) -> tuple[Self, Array]:
        """Both corrections of the bias go into the rate and epsilon, so no array is divided."""
        counts = counts + 1
        first, second = (-jnp.expm1(counts * jnp.log1p(-g)) for g in (self.gain, self.square_gain))
        root = jnp.sqrt(second)
        return self._replace(rate=self.rate * root / first, eps=self.eps * root), counts

    def step(self, gradient: Array, param: Array, moments: Moments) -> tuple[Array, Moments]:
        gradient = self.sign * gradient + self.l2 * param
        mean = _averaged(moments["exp_avg"], gradient, self.gain)
        square = _averaged(moments["exp_avg_sq"], gradient * gradient, self.square_gain)
        after = {"exp_avg": mean, "exp_avg_sq": square}
        if "max_exp_avg_sq" in moments:
            after["max_exp_avg_sq"] = square = jnp.maximum(moments["max_exp_avg_sq"], square)
        return -self.shrinkage * param - self.rate * mean / (jnp.sqrt(square) + self.eps), after


class RMSprop(NamedTuple):
    rate: Number
    sign: Number
    l2: Number
    eps: Number
    gain: Number
    """1 - alpha."""
    momentum: Number

    @classmethod
    def of(cls, group: Group) -> Self:
        return cls(*_common(group), group["eps"], 1 - group["alpha"], group["momentum"])

    @staticmethod
    def moments(group: Group) -> tuple[str, ...]:
        return "square_avg", "momentum_buffer", *(["grad_avg"] if group["centered"] else [])

    def counted(self, counts: Array) -> tuple[Self, Array]:
        return self, counts + 1

    def step(self, gradient: Array, param: Array, moments: Moments) -> tuple[Array, Moments]:
        gradient, before = self.sign * gradient + self.l2 * param, moments["momentum_buffer"]
        spread = _averaged(moments["square_avg"], gradient * gradient, self.gain)
        after = {"square_avg": spread}
        if "grad_avg" in moments:
            after["grad_avg"] = mean = _averaged(moments["grad_avg"], gradient, self.gain)
            spread = spread - mean * mean
        buffer = self.momentum * before + gradient / (jnp.sqrt(spread) + self.eps)
        after["momentum_buffer"] = jnp.where(self.momentum > 0, buffer, before)
        return -self.rate * buffer, after


TorchRule: TypeAlias = SGD | Adam | RMSprop
RULES: dict[str, type[TorchRule]] = {"SGD": SGD, "Adam": Adam, "RMSprop": RMSprop}


def _common(group: Group) -> tuple[float, float, float]:
    return float(group["lr"]), -1.0 if group["maximize"] else 1.0, float(group["weight_decay"])


def _averaged(average: Array, value: Array, gain: Number) -> Array:
    return (1 - gain) * average + gain * value


class Member(NamedTuple):
    """A parameter that is trained."""

    path: str
    group: int
    moments: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class GroupedUpdate:
    """An `Update`, whose `rates` have a row of the rule's numbers for each group.

    The state is every member's count of steps, in one array, and then each member's moments.
    """

    rule: type[TorchRule]
    members: tuple[Member, ...]

    @property
    def numbers_per_group(self) -> int:
        return len(self.rule._fields)

    def __call__(
        self, slope: Slope, state: Leaves, params: Params, rates: Array | None
    ) -> tuple[Params, list[Array]]:
        assert rates is not None
        counts, moments = self.split(state)
        # Vectors over the members, so that a model of many arrays adds no scalar operations.
        groups = np.array([each.group for each in self.members])
        numbers, counts = self.rule(*rates[groups].T).counted(counts)
        updates = {}
        for i, (path, _, _) in enumerate(self.members):
            own = self.rule(*(each[i].astype(params[path].dtype) for each in numbers))
            updates[path], moments[i] = own.step(slope.gradients[path], params[path], moments[i])
        return updates, self.joined(counts, moments)

    def split(self, state: Leaves) -> tuple[Array, list[Moments]]:
        arrays = iter(state[1:])
        return state[0], [{name: next(arrays) for name in each.moments} for each in self.members]

    def joined(self, counts: Array, moments: Sequence[Mapping[str, Array]]) -> list[Array]:
        pairs = zip(self.members, moments, strict=True)
        return [counts, *(own[name] for member, own in pairs for name in member.moments)]
