"""Holds a checkpoint's lock and forks a worker, as a data loader would. Both wait for a file."""

import os
import sys
import time
from pathlib import Path

from jaxgrad._training.checkpoint import sole_writer

with sole_writer(Path(sys.argv[1])):
    if os.fork() == 0:
        print("locked", flush=True)
    for _ in range(1200):
        if Path(f"{sys.argv[1]}.done").exists():
            break
        time.sleep(0.1)
