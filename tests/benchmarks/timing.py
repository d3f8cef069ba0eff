"""Side-by-side timing."""

import contextlib
import ctypes
import gc
import io
import statistics
import threading
import time

import psutil
import torch


def timed(work):
    """The result and the seconds that it took. Progress bars are swallowed."""
    with contextlib.redirect_stderr(io.StringIO()):
        start = time.perf_counter()
        result = work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return result, time.perf_counter() - start


def with_peak(work):
    """`timed`, and the megabytes by which the resident memory rose meanwhile (Linux, CPU only)."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # Or memory freed earlier would hide what is used now.
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample():
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        result, seconds = timed(work)
    finally:
        done.set()
        sampler.join()
    return result, seconds, (max(samples) - samples[0]) / 2**20


def compare(work, sides, repeats, check=None):
    """Rows for sides that do the same work; the first is ours.

    A first run of each warms up, gives the peak memory, and is checked against ours. Then the
    sides take turns, and a ratio is the median over those rounds of their time over ours. With no
    repeats, for peers that take minutes, only ours is warmed up and the first runs are the round.
    """
    ours, *peers = sides
    cold = {name: timed(side)[1] for name, side in sides.items() if not repeats and ours in name}
    first = {name: with_peak(side) for name, side in sides.items()}
    for name in peers if check else ():
        check(first[ours][0], first[name][0])
    rounds = [{name: timed(side)[1] for name, side in sides.items()} for _ in range(repeats)]
    rounds = rounds or [{name: seconds for name, (_, seconds, _) in first.items()}]
    return [
        {
            "work": work,
            "side": name,
            "seconds": statistics.median(times[name] for times in rounds),
            "ratio": statistics.median(times[name] / times[ours] for times in rounds),
            "first run": cold.get(name, first[name][1]),
            "peak MB": round(first[name][2]),
        }
        for name in sides
    ]


def agree(tolerance):
    """A check that all but one in a thousand values are this close.

    Rounding can tip a near tie in the router, after which that one query differs.
    """

    def check(ours, theirs):
        ours, theirs = (torch.as_tensor(values).cpu().double() for values in (ours, theirs))
        assert ours.shape == theirs.shape, (ours.shape, theirs.shape)
        assert ours.std() > 10 * tolerance, "The results are too even to show a disagreement."
        differing = ((ours - theirs).abs() > tolerance).double().mean()
        assert differing <= 0.001, f"{differing:.2%} of the results differ from ours."

    return check
