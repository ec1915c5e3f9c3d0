"""Force rare schedules of thread pools, to find tests and code that assume the usual one.

With this folder on PYTHONPATH, it applies to subprocesses too. `SCHEDULE` is one of:

- `early`: a job is done before `submit` returns, unless it blocks.
- `late`: a job starts up to 20 ms late.
- `mixed`: either, or neither, for each job.
"""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

submit = ThreadPoolExecutor.submit
chance = random.Random()  # tests may seed the shared one


def early(executor, job):
    future = submit(executor, job)
    wait([future], timeout=0.1)
    return future


def late(executor, job):
    def delayed():
        time.sleep(0.02 * chance.random() ** 3)
        return job()

    return submit(executor, delayed)


WAYS = {"early": [early], "late": [late], "mixed": [early, late, submit]}[os.environ["SCHEDULE"]]


def submit_on_schedule(executor, function, /, *args, **kwargs):
    return chance.choice(WAYS)(executor, partial(function, *args, **kwargs))


ThreadPoolExecutor.submit = submit_on_schedule
