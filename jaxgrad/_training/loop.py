"""Takes one network through its epochs."""

import contextlib
import threading
import time
from collections.abc import Iterable

from jaxgrad._base.progress import Bar
from jaxgrad._data.rows import Rows
from jaxgrad._engine.residence import EditWatch, Residence
from jaxgrad._training.driver import DivergedError, Driver, most_steps
from jaxgrad._training.plan import Plan
from jaxgrad._training.run import Run
from jaxgrad._training.shared import data_key
from jaxgrad._training.staging import Stager, covering
from jaxgrad._training.stepper import network_stepper, state_of


def train(run: Run, residence: Residence, bar: Bar, cancelled: threading.Event) -> None:
    bar.advance(run.steps_done)
    while not run.is_over:
        with contextlib.closing(_driver(run.plan, residence)) as driver:
            _train_until_edited(run, driver, residence, bar, cancelled)
        residence = Residence()


def edit_watch(plans: Iterable[Plan]) -> EditWatch:
    """Watches the rows that an `on_epoch` could edit after they were placed."""
    plans = list(plans)
    by_data: dict[object, list[Rows]] = {}
    if any(plan.options.on_epoch and plan.job.placement.keeps_rows for plan in plans):
        for plan in plans:
            held = [plan.validator.rows] if plan.validator else []
            for rows in (plan.job.rows, *held):
                by_data.setdefault(data_key(rows), []).append(rows)
    return EditWatch([covering(parts) for parts in by_data.values()])


def _driver(plan: Plan, residence: Residence) -> Driver:
    job, batches = plan.step_job, plan.batches
    rows = residence.place(job.rows, job.placement)
    stager = Stager(job, rows, batches, plan.rates, plan.weights(), plan.units, most_steps(job))
    stepper = network_stepper(job, plan.wrt, plan.optimizer, batches.size)
    return Driver(job, stepper, plan.step_key, stager, batches)


def _train_until_edited(
    run: Run, driver: Driver, residence: Residence, bar: Bar, cancelled: threading.Event
) -> None:
    """Returns when the run is over, or when `on_epoch` has edited rows that were placed."""
    plan, validator = run.plan, run.plan.validator
    score = validator and validator.scorer(residence.place(validator.rows, plan.job.placement))
    edits = edit_watch([plan])
    advances = driver.advance(
        state_of(run.now.state),
        range(run.epochs_done, plan.epochs),
        bar,
        cancelled,
        one_by_one=run.needs_every_epoch,
        stage_next_epoch=plan.options.on_epoch is None,  # A callback may edit the data in place.
    )
    started = time.perf_counter()
    try:
        for state, losses in advances:
            scores = score(state.leaves) if score else None
            run.record(state, losses, scores, time.perf_counter() - started)
            if run.is_over or edits.has_changed():
                return
            started = time.perf_counter()
    except DivergedError:
        raise run.divergence() from None
