"""One of two processes, with two CPU devices each, that meet on loopback."""

import os
import signal
import sys
import time

import jax
import numpy as np
import optax

import jaxgrad as jg
from tests.helpers import arrays, mlp, table


def train(mesh, **options):
    model = mlp(dropout=0.1)
    jg.fit(
        model,
        *table(101),
        epochs=4,
        batch_size=10,
        optimizer=optax.sgd(0.01, 0.9),
        validation=table(33, seed=1),
        mesh=mesh,
        **options,
    )
    return model


def everything(mesh, **options):
    model, (x, y) = train(mesh, **options), table(101)
    windows = jg.Windows(x[:, 0], length=3, horizon=1)
    forecaster = mlp()
    jg.fit(forecaster, windows, epochs=1, batch_size=7, optimizer=optax.sgd(0.01), mesh=mesh)
    return arrays(model) | {
        "predict": jg.predict(model, x, mesh=mesh),
        "losses": jg.losses(forecaster, windows, mesh=mesh),
        "norms": jg.grad_norms(model, x, y, mesh=mesh, chunk_size=6).norm,
        "expected": jg.expected_grad_norms(model, x, loss="mse", mesh=mesh),
        "select": jg.select(model, x, 7, labeled=[3, 4], mesh=mesh),
    }


def main(rank, port, folder, task):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    mesh = jax.make_mesh((4,), ("devices",))
    checkpoint = f"{folder}/run{rank}.safetensors"  # As if each had a disk of its own.

    def on_epoch(e):
        print("epoch", e.epoch, flush=True)
        if task == "die" and e.epoch == 1:
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(300)

    results = everything(mesh, checkpoint=checkpoint, on_epoch=on_epoch, progress=True)
    np.savez(f"{folder}/results{rank}.npz", **results)
    private, privacy = mlp(depth=1, batch_norm=False), jg.Privacy(clip=1, delta=1e-5, noise=1)
    jg.fit(private, *table(101), epochs=1, batch_size=10, privacy=privacy, mesh=mesh)
    np.save(f"{folder}/private{rank}.npy", private.head.kernel[...])
    x, pair = table(50)[0], jg.Ensemble([mlp(), mlp()])
    for model, rows, options in (
        (mlp(), table(50 + rank)[0], {}),
        (mlp(), table(50, 3 + rank)[0], {}),
        (mlp(), table(50, seed=rank)[0], {}),
        (pair, x, {"each": True, "subset": [49 + rank]}),
        (jg.Ensemble(pair.members[: 1 + rank]), x, {"each": True}),
    ):
        try:
            jg.predict(model, rows, mesh=mesh, **options)
        except (ValueError, IndexError) as error:
            print("refused:", " ".join(str(error).split()))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
