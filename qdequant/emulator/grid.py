"""Runs the batches of a launch: one after another, or side by side while blocks may be waiting for later ones."""

from .batch import Launch
from .kernel import Kernel
from .scheduler import ThreadScheduler
from .watchdog import Watchdog

# As many threads as an H100 holds at once. A kernel that needs more to be running would hang there too.
_MAX_RESIDENT_BATCHES = 17


def run_grid(kernel: Kernel, launch: Launch) -> None:
    batches = launch.batches()
    resident: list[ThreadScheduler] = []
    watchdog = Watchdog()
    while True:
        all_may_wait = all(scheduler.is_polling for scheduler in resident)
        if all_may_wait and len(resident) < _MAX_RESIDENT_BATCHES and (batch := next(batches, None)):
            resident.append(ThreadScheduler(kernel, batch))
        if not resident:
            return
        for scheduler in resident:
            scheduler.run_round()
        if any(scheduler.has_ended for scheduler in resident):
            resident = [scheduler for scheduler in resident if not scheduler.has_ended]
            watchdog = Watchdog()
        else:
            watchdog.inspect(resident)
