"""A stacked sweep and then a tree, each with a folder. They may get SIGKILL in a write."""

import os
import signal
import sys

import numpy as np

import jaxgrad as jg
from jaxgrad._training import checkpoint as folders
from tests.helpers import arrays, assert_same_model, mlp, table

X, Y = table(128)


def make(seed, **options):
    return mlp(seed=seed, **{"depth": 1, "dropout": 0.1} | options)


def sweep(folder, **options):
    """One network runs to its end, one is out of patience, and `on_epoch` stops one."""

    def on_epoch(e):
        epochs.append((e.index, e.epoch))
        return (e.index, e.epoch) == (2, 1)

    models, epochs = [make(seed) for seed in range(3)], []
    frozen = {"learning_rate": 0, "patience": 2}
    each = [{"subset": range(70)}, frozen, {"seed": 1}]
    options |= {"epochs": 4, "batch_size": 32, "validation": range(20), "metrics": ["mae"]}
    histories = jg.fit_many(
        models, X, Y, each=each, frozen_stats=True, on_epoch=on_epoch, checkpoint=folder, **options
    )
    return models, histories, epochs


def grow(folder, **options):
    def node(rngs):
        return jg.MLP(3, 1, depth=1, width=8, dropout=0.1, rngs=rngs)

    tree = {"y": Y, "max_depth": 1, "min_points": 8, "epochs": 3, "learning_rate": 0.03}
    return jg.fit_tree(node, X, batch_size=32, checkpoint=folder, **tree | options)


def assert_same_tree(a, b):
    ours, theirs = ({k: v for k, v in arrays(t).items() if k != "table.seconds"} for t in (a, b))
    np.testing.assert_equal(ours, theirs)


def main(folder, death):
    def replace(draft, target):
        if (f"in the {target.parent.name}", target.name) == (death, "network-1.safetensors"):
            os.truncate(draft, 1000)
            os.kill(os.getpid(), signal.SIGKILL)
        real_replace(draft, target)

    # Otherwise a slow compile would bring a save, and the kill, at an earlier epoch.
    folders._SECONDS_BETWEEN_SAVES = np.inf
    real_replace, os.replace, trained = os.replace, replace, set()
    models, _, epochs = sweep(f"{folder}/sweep", stack=True)
    tree = grow(f"{folder}/tree", stack=True, on_epoch=lambda e: trained.add(e.index))
    for model, unbroken in zip(models, sweep(None, stack=True)[0], strict=True):
        assert_same_model(model, unbroken)
    assert_same_tree(tree, grow(None, stack=True))
    print("trained", epochs + sorted(trained))


if __name__ == "__main__":
    main(*sys.argv[1:])
