import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxgrad as jg
from jaxgrad._data.padded import Padded
from jaxgrad._engine.inputs import as_rows
from tests.helpers import assert_close, compiles


class Tagger(nnx.Module):
    """Logits for each token, from it and the mean of its text. Id 0 is padding."""

    def __init__(self, masks=True, pools=False):
        rngs = nnx.Rngs(0)
        self.words = nnx.Embed(20, 6, rngs=rngs)
        self.mix, self.head = nnx.Linear(6, 6, rngs=rngs), nnx.Linear(6, 3, rngs=rngs)
        self.masks, self.pools = masks, pools

    def __call__(self, ids):
        h = jnp.tanh(self.mix(self.words(ids)))
        keep = (ids != 0)[..., None] | (not self.masks)
        mean = (h * keep).sum(1, keepdims=True) / keep.sum(1, keepdims=True)
        return self.head(mean[:, 0] if self.pools else h + mean)


def texts(count=300, seed=0, longest=45):
    rng = np.random.default_rng(seed)
    lengths = np.clip(rng.lognormal(2.6, 0.6, count).astype(int), 2, longest)
    return [rng.integers(1, 20, length) for length in lengths]


def by_hand(model, ids, labels=None):
    """The outputs of one unpadded row in float64, or its loss and its gradient's norm."""
    w = {
        ".".join(path): np.asarray(v[...], np.float64)
        for path, v in nnx.to_flat_state(nnx.state(model))
    }
    e = w["words.embedding"][ids]
    h = np.tanh(e @ w["mix.kernel"] + w["mix.bias"])
    top = h.mean(0, keepdims=True) if model.pools else h + h.mean(0)
    logits = top @ w["head.kernel"] + w["head.bias"]
    if labels is None:
        return logits[0] if model.pools else logits
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    onehot = np.eye(3)[np.atleast_1d(labels)]
    errors = (p - onehot) / len(p)
    back = errors @ w["head.kernel"].T
    back = (back.sum(0) / len(ids) + (0 if model.pools else back)) * (1 - h**2)
    table = np.zeros((20, 6))
    np.add.at(table, ids, back @ w["mix.kernel"].T)
    parts = table, e.T @ back, back.sum(0), top.T @ errors, errors.sum(0)
    return -(onehot * np.log(p)).sum(1).mean(), np.concatenate([a.ravel() for a in parts])


def test_norms_are_those_of_the_unpadded_rows_in_their_order():
    model, x = Tagger(), texts()
    y = [ids % 3 for ids in x]
    data = Padded(list(zip(x, y, strict=True)), fill={"y": -100})
    assert len(as_rows(data).lengths.sizes) > 1
    scores = jg.grad_norms(model, data, loss="cross_entropy")
    losses, gradients = zip(*(by_hand(model, *row) for row in data), strict=True)
    assert_close(scores.loss, losses)
    assert_close(scores.norm, np.linalg.norm(gradients, axis=1))

    with compiles() as seen:
        some = jg.grad_norms(model, data, loss="cross_entropy", subset=[7, 2, 7, 150])
    assert_close(some.norm, scores.norm[[7, 2, 7, 150]])
    assert not seen
