"""The two sizes at which everything is timed."""

from dataclasses import dataclass

import lmc_interp as li


@dataclass
class Size:
    """An LMC, the name of the Dense config of its size, and how much work to time."""

    model: li.Transformer
    dense: str
    repeats: int
    is_trained: bool


def small(device, repeats):
    return Size(li.load("lmc", device=device), "dense", repeats or 5, is_trained=True)


def paper(device, repeats):
    model = li.build("lmc-paper", li.generate_graph(2000, 200, 20)).to(device)
    return Size(model, "dense-paper", repeats or 0, is_trained=False)


SIZES = {"small": small, "paper": paper}
