"""What `on_epoch` changes of the model, the loss or the options takes effect from the next epoch.

A program holds what the user's code computed when it was traced. So once a plan's `Watch` has seen
a change, the plan is made again from the user's objects, and the run's state moves over to it.
What cannot take effect is warned of.

The run has its own copy of the weights, so an edit of the user's model can only be meant for an
array that training leaves alone. That model keeps its starting weights until the run ends, unless
it has a PyTorch optimizer: a callback that saves the two must find them at the same epoch.
"""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.types import Array, Leaves, Params
from jaxgrad._base.waiting import entry_point
from jaxgrad._data.datasets import is_resized
from jaxgrad._engine.watch import reach_of
from jaxgrad._models.origins import stand_ins
from jaxgrad._torch.loss_job import CONSTANT_WEIGHTS, fitted_loss
from jaxgrad._training.checkpoint import Snapshot
from jaxgrad._training.identity import digest_key
from jaxgrad._training.plan import Plan
from jaxgrad._training.step import State, StateLike, masters_of

_FIT_AGAIN = "Stop the run by returning True from on_epoch, make the change, and call fit again."


class Revision(NamedTuple):
    plan: Plan
    edits: Params
    """The arrays that the user has set, and that training had left alone."""


class Follower:
    """Keeps the plan of a run with an `on_epoch` up to date. `epoch` is the one that is next."""

    def __init__(self, plan: Plan, start: StateLike) -> None:
        self.plan = plan
        self._trained = set(_trained_by(plan))
        """In any epoch so far."""
        self._seen = plan.given_arrays
        """The arrays of the user's model, at the last look."""
        self._start = {
            n: a for n, a in _named(plan, start.leaves).items() if n not in self._trained
        }
        """The run's own before it could change them. In a resumed run they are not the model's."""
        self._told: set[str] = set()
        self._has_declined = False
        self._revised_before = 0
        """The epoch in which the latest change took effect."""
        self._stand_ins = _stand_ins_of(plan)

    def show_weights(self, state: StateLike) -> None:
        """With a PyTorch optimizer. Writing them is no change that the plan need follow."""
        plan = self.plan
        assert plan.loan is not None
        has_changed = plan.watch.has_changed()  # By the callback of another network.
        network = plan.job.network
        paths = network.architecture.paths
        shown = plan.loan.show_weights(plan.job.model, dict(zip(paths, state.leaves, strict=True)))
        names = dict(zip(paths, network.parts.names, strict=True))
        self._seen = self._seen | {
            names[path]: array.astype(self._seen[names[path]].dtype)
            for path, array in shown.items()
        }
        if not has_changed:
            plan.watch_again()

    def new_rates(self, epoch: int, *, is_last: bool) -> bool:
        """Whether the schedule may now give other rates. The plan then has those."""
        plan = self.plan
        if plan.job.placement.processes.in_any(plan.rate_watch.has_changed()):
            plan.read_rates(first=min(epoch * plan.batches.per_epoch, plan.steps - 1))
            return True
        if is_last and plan.rate_watch.has_code and plan.rates.are_outdated():
            self._tell_unseen(["learning_rate"])
        return False

    def revision(self, state: StateLike, epoch: int, *, is_last: bool) -> Revision | None:
        """None if the run goes on as it is. Any other must be accepted or declined."""
        tables = [
            t for each in (self.plan.job, self.plan.validator) if each for t in each.rows.tables
        ]
        if not is_last and any(is_resized(table) for table, _ in tables):
            self._tell(
                "length",
                f"The length of a Dataset changed before epoch {epoch}, but the run goes on with "
                f"the length that it began with. {_FIT_AGAIN}",
            )
        # Processes must plan again together.
        is_seen = self.plan.job.placement.processes.in_any(self.plan.may_be_outdated())
        may_be_unseen = is_last and self.plan.watch.has_code and not self._has_declined
        if not (is_seen or may_be_unseen):
            return None
        try:
            plan = _planned_again(self.plan)
        except Exception as error:  # Such as a hook that was only meant for looking at the model.
            if not is_last:
                self.decline(epoch, f"fit would now raise {error!r}.")
            return None
        changed = _differences(self.plan, plan)
        if not is_seen:
            if changed:
                self._tell_unseen(changed)
        elif fixed := [name for name in changed if name in ("subset", "set of metrics")]:
            self.decline(epoch, f"A run cannot change its {fixed[0]}. {_FIT_AGAIN}")
        elif (edits := self._edits(plan, state, epoch)) or changed or self.plan.is_optimizer_edited:
            return Revision(plan, edits)
        self._restore()
        self.plan.watch_again()
        return None

    def accept(self, revision: Revision, now: Snapshot, *, is_alone: bool) -> Snapshot:
        old, new = self.plan, revision.plan
        # These two are traced once more as the step compiles, when a callback on another thread
        # may have changed them again. Such a program must not be found under this key.
        is_retraced = old.model_key != new.model_key or old.optimizer.key != new.optimizer.key
        if is_retraced and not is_alone:
            new.owner = object()
        self.plan, self._seen, self._stand_ins = new, new.given_arrays, _stand_ins_of(new)
        self._trained |= set(_trained_by(new))
        self._start |= revision.edits
        self._revised_before = now.epochs

        def moved(leaves: Leaves) -> list[Array]:
            arrays = _named(old, leaves) | new.job.placement.replicate(revision.edits)
            return [arrays[name] for name in new.job.network.parts.names]

        leaves = moved(now.state.leaves)
        kept = {path: a for path, a in now.state.masters.items() if path in new.wrt.paths}
        masters = masters_of(new.wrt.get(leaves))
        masters |= {path: a for path, a in kept.items() if _are_alike(a, masters.get(path))}
        moments, has_restarted = _moments(old, now.state.optimizer, new)
        if has_restarted and self._revised_before < new.epochs:
            self._tell(
                "moments",
                f"Parameters join the run in epoch {self._revised_before}, so the optimizer's "
                "moments start afresh for all of them, as in a new call of fit. PyTorch's Adam "
                "would keep those of the others.",
            )
        state = State(leaves, moments, masters)
        return dataclasses.replace(now, state=state, best=now.best and moved(now.best))

    def warn_if_best_has_changed(self, now: Snapshot) -> None:
        """`patience` brings back the best epoch's weights, but not the settings of that epoch."""
        validator, history = self.plan.validator, now.history
        if validator is None or history.val_loss is None or not self.plan.options.patience:
            return
        if history.best_epoch >= self._revised_before:
            return
        then = history.val_loss[history.best_epoch]
        loss = validator.scorer(validator.rows)(now.best_leaves).loss
        if not np.isclose(loss, then, rtol=1e-3, atol=0):
            checks.warn(
                f"The model has the weights of epoch {history.best_epoch}, whose validation loss "
                f"was {then:.4g}. With what on_epoch has changed since, it is {loss:.4g}. Undo "
                "those changes to get that epoch's model."
            )

    def decline(self, epoch: int, reason: str) -> None:
        self._restore()
        self.plan.watch_again()
        self._has_declined = True
        self._tell(
            reason,
            f"What on_epoch changed before epoch {epoch} does not take effect, and the run goes on "
            f"with the model, loss and options that it had. {reason}",
        )

    def look_for_others(self) -> None:
        """Between two of this run's own callbacks, only another network's can change anything."""
        plan, changed = self.plan, []
        if "others" in self._told:
            return
        if plan.rate_watch.has_changed() and plan.rates.are_outdated():
            changed = ["learning_rate"]
        elif plan.watch.has_changed():
            try:
                changed = _differences(plan, _planned_again(plan))
            except Exception:  # `revision` reports it.
                return
            finally:
                self._restore()
        if changed:
            self._tell(
                "others",
                f"The on_epoch of one network changed the {changed[0]} of another that was at an "
                "epoch of its own, so the results depend on timing. Give each network its own, "
                "with each=, and let on_epoch change only that of epoch.index.",
            )

    def _edits(self, plan: Plan, state: StateLike, epoch: int) -> Params:
        network, own = plan.job.network, _named(self.plan, state.leaves)
        generators = {network.parts.names[i] for i in network.indices(nnx.RngState)}
        edits, lost = {}, []
        for name, array in plan.given_arrays.items():
            if not _are_alike(array, self._seen.get(name)):
                edits[name] = array
            elif name in generators or _are_equal(array, self._seen[name]):
                continue
            elif name not in self._trained and _are_equal(own[name], self._start[name]):
                edits[name] = array
            else:
                self._seen[name] = array
                if not _are_equal(own[name], array):  # They may be copied from `epoch.model`.
                    lost.append(name)
        if lost:
            self._tell(
                "edits",
                f"on_epoch edited the model's {checks.listing(lost, 3)} before epoch {epoch}, "
                "which does not take effect: the run goes on with its own copy of them, which "
                f"the model is given at the end. {_FIT_AGAIN}",
            )
        return edits

    def _restore(self) -> None:
        """Planning has refreshed a wrapper's stand-ins, but the run will write to the old ones."""
        for stand_in, attributes in self._stand_ins:
            object.__setattr__(stand_in, "__dict__", attributes)

    def _tell_unseen(self, changed: list[str]) -> None:
        checks.warn(
            f"The {changed[0]} was changed during the run in a way that fit cannot follow, as "
            "through a file or a random generator, so the run went on with the old one. Keep the "
            "setting in a variable, a list or an attribute."
        )

    def _tell(self, about: str, message: str) -> None:
        if about not in self._told:
            self._told.add(about)
            checks.warn(message)


def warn_if_loss_has_moved(plan: Plan) -> None:
    """Once the model is trained. A trace does not show which weights a loss read through NumPy."""
    job = plan.job
    if not callable(job.known_loss):
        return
    if not any(isinstance(each, nnx.Param) for each in reach_of(job.known_loss).holders):
        return
    loss, _, read = fitted_loss(job.known_loss, job, plan.options.wrt, gradient=True)
    if not read and _differ(plan.loss_key, loss.full_key):
        checks.warn(
            "The loss has changed with training. It seems to read the model's own weights, as "
            f"through NumPy, {CONSTANT_WEIGHTS}"
        )


@entry_point  # A call of its own, so that a module which fails its check cannot fail the run's.
def _planned_again(plan: Plan) -> Plan:
    return plan.again()


def _differences(old: Plan, new: Plan) -> list[str]:
    changed = [name for name, key in new.readings.items() if _differ(old.readings[name], key)]
    is_rebuilt = old.job.network.architecture is not new.job.network.architecture
    return [*changed, "model"] if is_rebuilt else changed


def _differ(a: Hashable, b: Hashable) -> bool:
    # As digests too, because the keys of two traces with a callback are never equal.
    return a != b and digest_key(a) != digest_key(b)


def _moments(old: Plan, state: Leaves, new: Plan) -> tuple[list[Array], bool]:
    """The optimizer's state for a new plan, and whether any of the old had to be dropped."""
    if new.loan:  # It has read the state that the old one wrote, as `on_epoch` left it.
        return new.start().optimizer, False

    def by_place(plan: Plan, arrays: Leaves) -> dict[tuple, Array]:
        places = jax.tree.leaves_with_path(plan.optimizer.nested(arrays))
        return {place: array for (place, _), array in zip(places, arrays, strict=True)}

    before, fresh = by_place(old, state), by_place(new, new.start().optimizer)
    kept = {at: before[at] for at, array in fresh.items() if _are_alike(array, before.get(at))}
    fitting = len(kept)
    # Adam corrects all its moments by one count of steps, which would make a new parameter's
    # steps up to six times too long. So whatever shares such a count with one starts afresh.
    for owner in {at[:-2] for at in fresh if at not in kept}:
        if (*owner, jax.tree_util.GetAttrKey("count")) in fresh:
            kept = {at: array for at, array in kept.items() if owner not in (at[:-1], at[:-2])}
    return list((fresh | kept).values()), len(kept) < fitting


def _named(plan: Plan, leaves: Leaves) -> Params:
    return dict(zip(plan.job.network.parts.names, leaves, strict=True))


def _trained_by(plan: Plan) -> list[str]:
    return [plan.job.network.parts.names[i] for i in plan.wrt.indices]


def _stand_ins_of(plan: Plan) -> list[tuple[nnx.Module, dict[str, object]]]:
    return [(each.model, vars(each.model)) for each in stand_ins(plan.job.model)]


def _are_alike(a: Array, b: Array | None) -> bool:
    return b is not None and (a.shape, a.dtype) == (b.shape, b.dtype)


def _are_equal(a: Array, b: Array) -> bool:
    """In the dtype of `a`, since a program narrows 64 bits."""
    return a is b or np.asarray(a).tobytes() == np.asarray(b).astype(a.dtype).tobytes()
