"""Models that break methods which match layers or hook into them. Rows have 4 features."""

import jax
import jax.numpy as jnp
from flax import nnx


class Custom(nnx.Module):
    def __init__(self, forward, **parts):
        self.forward = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def __call__(self, x):
        return self.forward(self, x)


def dense(forward):
    """A model of two 4 x 4 layers `a` and `b`."""
    return lambda rngs: Custom(forward, a=linear(rngs), b=linear(rngs))


def linear(rngs, inputs=4):
    return nnx.Linear(inputs, 4, bias_init=nnx.initializers.normal(0.5), rngs=rngs)


def before_linear(make, width, prepare=lambda x: x):
    def forward(m, x):
        return m.b(jnp.tanh(m.a(prepare(x))).reshape(len(x), width))

    return lambda rngs: Custom(forward, a=make(rngs), b=linear(rngs, width))


@jax.custom_vjp
def doubled_backward(x, w):
    return x @ w


doubled_backward.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, 2 * r[0].T @ g))


def shared(rngs):
    layer = linear(rngs)
    return nnx.Sequential(layer, jnp.tanh, layer)


def scan(m, x):
    w = m.a.kernel[...]
    return m.b(jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=3)[0])


def cond(m, x):
    a, b = m.a.kernel[...], m.b.kernel[...]
    return jax.vmap(lambda row: jax.lax.cond(row[0] > 0, lambda: row @ a, lambda: row @ b))(x)


def recurrent(m, x):
    state = jnp.zeros((len(x), 4))
    for step in range(4):
        state, _ = m.cell(state, x[:, step, None])
    return state


def kernel(m):
    return m.a.kernel[...]


def pairs(x):
    return x.reshape(len(x), 2, 2)


ZOO = {
    "plain": dense(lambda m, x: m.b(jnp.tanh(m.a(x)))),
    "unused layer": dense(lambda m, x: m.b(x)),
    "shared layer": shared,
    "tied, transposed": dense(lambda m, x: jnp.tanh(m.a(x)) @ kernel(m).T),
    "transposed": dense(lambda m, x: m.b(jnp.tanh(x @ kernel(m).T))),
    "reshaped": dense(lambda m, x: m.b((x[:, :2] @ kernel(m).reshape(2, 8))[:, ::2])),
    "masked": dense(lambda m, x: m.b(x @ jnp.tril(kernel(m)))),
    "sliced": dense(lambda m, x: m.b(x[:, :2] @ kernel(m)[1:3])),
    "normalised": dense(lambda m, x: m.b(x @ (kernel(m) / jnp.linalg.norm(kernel(m), axis=0)))),
    "summed": dense(lambda m, x: x @ (kernel(m) + m.b.kernel[...])),
    "broadcast": dense(lambda m, x: x @ jnp.broadcast_to(m.a.bias[...], (4, 4))),
    "block diagonal": dense(
        lambda m, x: jnp.einsum("ngi,gio->ngo", pairs(x), kernel(m).reshape(2, 2, 4)).sum(1)
    ),
    "along a sequence": before_linear(lambda r: linear(r, 2), 8, pairs),
    "near-equal steps": dense(
        lambda m, x: 1e2 * jnp.diff(jnp.tanh(m.a(jnp.stack([x, x + 0.05], 1))), axis=1)[:, 0]
    ),
    "convolution": before_linear(lambda r: nnx.Conv(2, 3, (2,), rngs=r), 6, pairs),
    "embedding": before_linear(
        lambda r: nnx.Embed(3, 2, rngs=r), 8, lambda x: (x > 0) + 1 * (x > 1)
    ),
    "attention": before_linear(
        lambda r: nnx.MultiHeadAttention(2, 2, 4, decode=False, rngs=r), 4, pairs
    ),
    "recurrent cell": lambda r: Custom(recurrent, cell=nnx.GRUCell(1, 4, rngs=r)),
    "LayerNorm": lambda r: nnx.Sequential(linear(r), nnx.LayerNorm(4, rngs=r), linear(r)),
    "BatchNorm": lambda r: nnx.Sequential(linear(r), nnx.BatchNorm(4, rngs=r), linear(r)),
    "dropout": lambda r: nnx.Sequential(linear(r), nnx.Dropout(0.5, rngs=r), linear(r)),
    "nested jit": dense(
        lambda m, x: m.b(jax.jit(lambda x, w: jax.jit(jnp.dot)(x, w))(x, kernel(m)))
    ),
    "remat": dense(lambda m, x: m.b(jax.checkpoint(lambda x, w: jnp.tanh(x @ w))(x, kernel(m)))),
    "scan": dense(scan),
    "cond": dense(cond),
    "custom_vjp": dense(lambda m, x: m.b(doubled_backward(x, kernel(m)))),
    "outputs on two axes": dense(lambda m, x: pairs(m.b(jnp.tanh(m.a(x))))),
    "ends in squeeze": dense(lambda m, x: m.b(m.a(x)).squeeze()),
}
