"""Runs a script on a Ray of its own, with a `Model` that kills its worker once: `driver.py SCRIPT ARGUMENTS...`."""

import contextlib
import os
import runpy
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import ray

import qdequant
from qdequant.models.layers.decoder import Decoder

NOTES = Path(os.environ["NOTES"])
FATAL_SEED = int(os.environ["FATAL_SEED"])


class MortalModel(qdequant.Model):
    """Notes each row that it is given in a file of its process. The first to get the fatal row dies."""

    def __init__(self, path):
        # The bigram model's layers add nothing, so the emulator is spared them.
        with mock.patch("qdequant.models.arch.llama.Decoder", lambda loader, blocks: Decoder(loader, [])):
            super().__init__(path, capacity=128, max_sequences=2, k_bits=16, v_bits=16)

    def submit(self, prompt, *, seed, **options):
        with (NOTES / f"{os.getpid()}.rows").open("a") as rows:
            print(seed, file=rows)
        while len(list(NOTES.glob("*.rows"))) < 2:  # or the first to load might do it all
            time.sleep(0.05)
        request = super().submit(prompt, seed=seed, **options)
        if seed == FATAL_SEED:
            with contextlib.suppress(FileExistsError):
                (NOTES / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        return request


if __name__ == "__main__":
    sys.argv.pop(0)
    qdequant.Model = MortalModel
    with ray.init(address="local", num_cpus=3, num_gpus=2, object_store_memory=2**28, include_dashboard=False):
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        runpy.run_path(sys.argv[0], run_name="__main__")
