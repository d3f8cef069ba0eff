"""Parts and an intervention as a user writes them: the how-to's, and two more memories."""

import re
from pathlib import Path

import torch
from torch import nn

import lmc_interp as li

_PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8")
for _block in re.findall(r"^```python\n(.*?)^```", _PAGE, re.S | re.M):
    if "class " in _block:
        exec(_block.partition("\nlmc = ")[0])

ProductKeys, Injected, Steer = (globals()[name] for name in ("ProductKeys", "Injected", "Steer"))


class Table(li.Memory):
    """Without experts, with a buffer, and with a hook point of its own."""

    value_matrix = "values.weight"

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("order", torch.randperm(config.d_model))
        self.keys = nn.Linear(config.d_model, 11)
        self.hook_scores = li.HookPoint(row=11)
        self.hook_hidden = li.HookPoint(neuron=11)
        self.values = nn.Linear(11, config.d_model)

    def read(self, resid):
        scores = self.hook_scores(self.keys(resid[..., self.order]))
        return self.values(self.hook_hidden(scores.softmax(dim=-1)))


class Smeared(Table):
    """It looks at the token before, and squashes its product."""

    def read(self, resid):
        return super().read(resid + nn.functional.pad(resid, (0, 0, 1, -1))).tanh()


li.register("table", Table)
li.register("smeared", Smeared)
