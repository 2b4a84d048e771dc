"""The ways in which models keep things in Python between calls.

A habit gives what a model holds as `held`, and a function of the model that says whether to skip a
layer. None says so within a thousand calls, so no comparison of results could find it.
"""

import collections
import dataclasses
import functools
import itertools
import logging
import random
import types

import numpy as np
import scipy.stats

RARELY = 1e-9
STEPS = 0
LOG = logging.getLogger("habits")
RNG = np.random.default_rng(0)


def by_key(m):
    m.held["step"] += 1
    return m.held["step"] % 10_000 == 0


def by_index(m):
    m.held[0] += 1
    return m.held[0] > 10_000


def by_attribute(m):
    step = m.held.step = m.held.step + 1
    return step > 10_000


def by_alias(m):
    state = m.held["schedule"][0]
    state.step += 1
    return state.step > 10_000


def by_values(m):
    m.held["step"] += 1
    return sum(m.held.values()) > 10_000


def on_one_line(m):
    m.held[0] += 1; return m.held[0] > 10_000  # noqa: E702  # fmt: skip


def rarely_one():
    distribution = scipy.stats.bernoulli(RARELY)
    distribution.random_state = np.random.default_rng(0)
    return distribution, lambda m: m.held.rvs()


def by_global(m):
    global STEPS
    STEPS += 1
    return STEPS < 0


def by_default(m, steps=[0]):  # noqa: B006
    steps[0] += 1
    return steps[0] < 0


def by_closure():
    steps = 0

    def asks(m):
        nonlocal steps
        steps += 1
        return steps > 10_000

    return None, asks


@dataclasses.dataclass(slots=True, eq=False)
class Clock:
    step: int = 0

    def __call__(self):
        self.tick()
        return self.is_late

    def tick(self):
        self.step += 1

    @property
    def is_late(self):
        return self.step > 10_000


class Shared:
    step = 0

    @classmethod
    def tick(cls):
        cls.step += 1
        return cls.step < 0


def warm_up():
    yield from [False] * 10_000


def draws(m):
    return m.held.random() < RARELY


def draws_at_a_rate(m):
    return m.held.rng.random() < m.held.rate


def takes_next(m):
    return next(m.held) > 10_000


def prints_and_decides(m):
    m.held["step"] += 1
    is_late = False
    if m.held["step"] > 10_000:
        print("warm")
        is_late = True
    return is_late


def by_another_attribute(m):
    m.held.step += 1
    m.is_late = m.held.step > 10_000
    return m.is_late


def by_leaving_early(m):
    def mark(marks):
        if m.held["step"] < 10_000:
            return
        marks.append(1)

    m.held["step"] += 1
    marks = []
    mark(marks)
    return bool(marks)


def by_leaving_a_loop(m):
    m.held["step"] += 1
    is_late = False
    for _ in range(2):
        if m.held["step"] < 10_000:
            continue
        is_late = True
    return is_late


def by_another_entry(m):
    m.held["step"] += 1
    m.flags = {}
    m.flags["late"] = m.held["step"] > 10_000
    return any(m.flags.values())


STATE = {
    "passed on": (lambda: (Clock(), by_another_attribute), "step"),
    "return": (lambda: ({"step": 0}, by_leaving_early), "step"),
    "continue": (lambda: ({"step": 0}, by_leaving_a_loop), "step"),
    "entry": (lambda: ({"step": 0}, by_another_entry), "step"),
    "numpy": (lambda: (np.random.default_rng(0), draws), "held"),
    "rate": (lambda: (types.SimpleNamespace(rng=RNG, rate=RARELY), draws_at_a_rate), "rng"),
    "RandomState": (lambda: (np.random.RandomState(0), draws), "held"),
    "Random": (lambda: (random.Random(0), draws), "held"),
    "bound method": (lambda: (RNG.random, lambda m: m.held() < RARELY), "held"),
    "partial": (lambda: (functools.partial(RNG.uniform, 1, 2), lambda m: m.held() < 1), "held"),
    "spawned": (lambda: (RNG, lambda m: m.held.spawn(1)[0].random() < RARELY), "held"),
    "global generator": (lambda: (None, lambda m: RNG.random() < RARELY), "RNG"),
    "Python's own": (lambda: (None, lambda m: random.random() < RARELY), "random"),
    "NumPy's own": (lambda: (None, lambda m: np.random.rand() < RARELY), "random"),  # noqa: NPY002
    "distribution": (rarely_one, "held"),
    "values": (lambda: ({"step": 0}, by_values), "step"),
    "one line": (lambda: ([0], on_one_line), "held"),
    "schedule": (lambda: ([False] * 10_000, lambda m: m.held.pop()), "held"),
    "dict": (lambda: ({"step": 0}, by_key), "step"),
    "Counter": (lambda: (collections.Counter(), by_key), "step"),
    "list": (lambda: ([0], by_index), r"held\[0\]"),
    "namespace": (lambda: (types.SimpleNamespace(step=0), by_attribute), r"held\.step"),
    "nested": (lambda: ({"schedule": [Clock()]}, by_alias), r"\[0\]\.step"),
    "object": (lambda: (Clock(), lambda m: m.held()), r"held\.step"),
    "class": (lambda: (None, lambda m: Shared.tick()), r"Shared\.step"),
    "global": (lambda: (None, by_global), "STEPS"),
    "default": (lambda: (None, by_default), "steps"),
    "closure": (by_closure, "steps"),
    "array in a closure": (
        lambda: (None, functools.partial(lambda a, m: a.__iadd__(1)[0] < 0, np.zeros(1))),
        "asks",
    ),
    "count iterator": (lambda: (itertools.count(), takes_next), "held"),
    "list iterator": (lambda: (iter([0] * 10_000), takes_next), "held"),
    "chained iterator": (lambda: (map(abs, itertools.chain(range(9_999))), takes_next), "held"),
    "cycle iterator": (lambda: (itertools.cycle([0] * 10_000), takes_next), "held"),
    "generator function": (lambda: (warm_up(), takes_next), "held"),
}


def tallies(m):
    m.held["calls"] += 1
    m.held["rows"] = m.held.get("rows", 0) + 3


def logs(m):
    m.held.append({"call": len(m.held)})


def caches(m):
    if "table" not in m.held:
        m.held["table"] = [1, 2]
    return m.held["table"][0] > 1


class Meter:
    def __init__(self):
        self.calls = 0

    def note(self):
        self.calls += 1

    def report(self):
        return self.calls


def prints(m):
    m.held["calls"] += 1
    calls = m.held["calls"]
    LOG.debug(
        "call %d",
        m.held["calls"],
    )
    if calls % 100 == 0 and calls > 1:
        text = f"{calls} calls"
        print(text, end="")
    elif calls == 1:
        LOG.debug("first")
    return False


class Average:
    def __init__(self):
        self.total = self.count = self.average = 0

    def note(self, value):
        self.total += value
        self.count += 1
        self.average = self.total / self.count
        if self.count % 100 == 0:
            LOG.info("%f", self.average)


def shares_a_name(m):
    m.held["rows"] += 1
    m.held["sum"] += 1
    rows = np.ones(3).sum()
    return rows > 3


def logs_a_sample(m):
    if m.held.random() < 0.01:
        LOG.debug("called")


def samples(m):
    if len(m.held) < 100:
        m.held.append(1)


HARMLESS = {
    "log of a bounded length": lambda: ([], samples),
    "printed count": lambda: ({"calls": 0}, prints),
    "average": lambda: (Average(), lambda m: m.held.note(2)),
    "shared names": lambda: ({"rows": 0, "sum": 0}, shares_a_name),
    "sampled log": lambda: (random.Random(0), logs_a_sample),
    "tally": lambda: ({"calls": 0}, tallies),
    "log": lambda: ([], logs),
    "cache": lambda: ({}, caches),
    "meter": lambda: (Meter(), lambda m: m.held.note()),
    "logger": lambda: (LOG, lambda m: m.held.debug("called")),
    "generator for the first weights": lambda: (random.Random(0), lambda m: False),
    "seeded anew": lambda: (None, lambda m: np.random.default_rng(0).random() < RARELY),
}


def by_length(m):
    m.held.append(1)
    return len(m.held) > 10**9


DOUBTFUL = {
    "beside a print": (lambda: ({"step": 0}, prints_and_decides), "step"),
    "rate of 0": (lambda: (types.SimpleNamespace(rng=RNG, rate=0.0), draws_at_a_rate), "rng"),
    "length": (lambda: ([], by_length), "held"),
    "entropy": (lambda: (None, lambda m: SYSTEM.random() < RARELY), "SYSTEM"),
    "unseeded": (
        lambda: (None, lambda m: np.random.default_rng().random() < RARELY),
        "default_rng",
    ),
}
SYSTEM = random.SystemRandom()
