"""Holds a target to the property: a result or a refusal, quickly and in bounded memory."""

import contextlib
import random
import resource
import shutil
import signal
import traceback
from collections import Counter
from pathlib import Path

from boxforge.errors import InputError, MissingCapabilityError

_CPU_SECONDS, _MORE_BYTES = 10, 2 << 30


class TookTooLong(BaseException):
    pass


def _interrupt(*_):
    raise TookTooLong


@contextlib.contextmanager
def _capped(caps_memory):
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    handler = signal.signal(signal.SIGPROF, _interrupt)
    if caps_memory and limits[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + _MORE_BYTES, limits[1]))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def campaign(target, seeds, folder, caps_memory=True):
    """Counts the outcomes of `target(rng, empty_folder)`, and tells each distinct fault once.

    AddressSanitizer cannot start under a cap on memory.
    """
    outcomes, faults = Counter(), {}
    with _capped(caps_memory):
        for seed in seeds:
            (scratch := folder / str(seed)).mkdir()
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
            try:
                target(random.Random(seed), scratch)
                outcomes["accepted"] += 1
            except (InputError, MissingCapabilityError):
                outcomes["refused"] += 1
            except (Exception, TookTooLong) as error:
                frames = traceback.extract_tb(error.__traceback__)
                ours = [one for one in frames if "site-packages" not in one.filename]
                where = [f"{Path(one.filename).name}:{one.lineno}" for one in ours[1:][-4:]]
                told = f"seed {seed}: {error!r:.200} at {' '.join(where)}"
                faults.setdefault((type(error), where[-1]), told)
            shutil.rmtree(scratch)
    return outcomes, list(faults.values())
