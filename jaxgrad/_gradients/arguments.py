"""Arrays that a function of an example takes as arguments, so that new values compile nothing.

They travel behind the arrays that the loss closes over, which every pass already hands on.
"""

import dataclasses

from jaxgrad._engine.example_loss import ExampleLoss
from jaxgrad._engine.job import Job
from jaxgrad._gradients.derivatives import Example
from jaxgrad._types import PyTree


def with_argument(job: Job, argument: PyTree) -> Job:
    loss = job.loss
    carrier = ExampleLoss(loss.key, [*loss.consts, argument], lambda consts: loss.bind(consts[:-1]))
    return dataclasses.replace(job, loss=carrier)


def argument_of(example: Example) -> PyTree:
    """What `with_argument` gave the example's job."""
    return example.consts[-1]
