"""Trains with a checkpoint, and gets SIGKILL after an epoch, in a write, or not at all."""

import os
import signal
import sys

import optax

import jaxgrad as jg
from tests.helpers import mlp, table

folder, death = sys.argv[1:]
real_fsync, writes, epochs = os.fsync, [], []


def fsync(descriptor):
    writes.append(descriptor)
    if death == "in a write" and len(writes) == 2:
        os.ftruncate(descriptor, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
    real_fsync(descriptor)


def on_epoch(e):
    epochs.append(e.epoch)
    if death == "after an epoch" and e.epoch == 1:
        os.kill(os.getpid(), signal.SIGKILL)


os.fsync = fsync
model = mlp(dropout=0.2)
history = jg.fit(
    model,
    *table(300),
    epochs=6,
    batch_size=32,
    loss=lambda prediction, target: (prediction - target) ** 4,
    optimizer=optax.adamw(optax.cosine_decay_schedule(0.01, 60)),
    validation=table(50, seed=1),
    patience=3,
    checkpoint=f"{folder}/run.safetensors",
    on_epoch=on_epoch,
)
jg.save(model, f"{folder}/final.safetensors", metadata={"loss": history.train_loss})
print(epochs)
