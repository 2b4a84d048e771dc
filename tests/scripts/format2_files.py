"""Writes the fixtures of format 2 into a new folder."""

import json
import sys
from pathlib import Path

import jaxgrad as jg
from tests.files.graphs import CONVOLUTIONAL, TEXT, TEXT_ROWS, graph_of
from tests.helpers import table

OPTIONS = {"epochs": 4, "batch_size": 4}


class _Stop(Exception):
    pass


def interrupt(path):
    """Leaves a checkpoint after two of the four epochs."""

    def stop(epoch):
        if epoch.epoch == 1:
            raise _Stop

    try:
        jg.fit(graph_of(CONVOLUTIONAL), *table(8), **OPTIONS, checkpoint=path, on_epoch=stop)
    except _Stop:
        pass


def main(folder):
    folder.mkdir(exist_ok=False)
    x, y = table(8)
    jg.save(jg.standardized(graph_of(CONVOLUTIONAL), x, y), folder / "standardized.safetensors")
    jg.save(graph_of(TEXT), folder / "text.safetensors")
    interrupt(folder / "checkpoint.safetensors")
    predictions = {
        name: jg.predict(jg.load(folder / f"{name}.safetensors"), rows).tolist()
        for name, rows in {"standardized": x, "text": TEXT_ROWS, "checkpoint": x}.items()
    }
    (folder / "predictions.json").write_text(json.dumps(predictions))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
