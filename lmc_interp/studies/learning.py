"""Study 1: whether and when a model groks (§3, Appendices B and J)."""

from math import inf

import pandas as pd
import torch.nn.functional as F

from lmc_interp.architectures.history import ONSET_ACCURACY, rates_in
from lmc_interp.architectures.transformer import Transformer
from lmc_interp.counting import Rate
from lmc_interp.engine.run import run
from lmc_interp.engine.sweep import accuracy
from lmc_interp.sites import Site
from lmc_interp.studies.tidy import rows, sample, table
from lmc_interp.training.recipe import Recipe

MOST_QUERIES = 25_000


def training(model: Transformer) -> pd.DataFrame:
    """Measure what a model has learnt (Table 6).

    Returns:
        Each split's accuracy, on at most 25,000 queries, and the model's size.
    """
    splits = {name: sample(model.graph.split(name), MOST_QUERIES) for name in model.graph.splits}
    scores = {name: accuracy(model, q) if len(q) else Rate(0, 0) for name, q in splits.items()}
    sizes = {
        "parameters": model.n_parameters,
        "width": model.config.d_model,
        "facts": len(model.graph.triples),
        "steps": model.history.step,
        "first above 0.1": model.history.onset or inf,
    }
    return table(rows({**scores, **sizes}))


def curve(model: Transformer) -> pd.DataFrame:
    """Read a model's training curve.

    Returns:
        Each split's accuracy at every evaluation.
    """
    evaluations = model.history.evaluations
    return table(row for each in evaluations for row in rows(rates_in(each), step=each["step"]))


def onset(model: Transformer) -> pd.DataFrame:
    """Find when a model grokked (Tables 2 and 9).

    Only the steps before the learning rate decays count.

    Returns:
        The first step with OOD accuracy above 0.1, which is infinite if there is none.
    """
    if model.history.recipe is None:
        raise ValueError("This model was not trained here, so it has no onset.")
    recipe = Recipe(**model.history.recipe)
    constant = (1 - recipe.decay_fraction) * recipe.steps
    seen = [row for row in model.history.evaluations if row["step"] <= constant]
    step = next((row["step"] for row in seen if row["ood"] > ONSET_ACCURACY), inf)
    length = seen[-1]["step"] if seen else 0
    return table(rows({"step": step, "crossed": Rate.of(step < inf), "steps run": length}))


def latents(model: Transformer) -> pd.DataFrame:
    """Measure how far the loop moves the residual at the answer (Appendix J).

    Returns:
        The mean cosine of the first and the last step's output.
    """
    config = model.config
    before_memory = config.layers_of(0)[-1] in config.memory_layers
    first = Site("resid_pre_memory" if before_memory else "resid", step=0, pos=-1)
    last = Site("resid", step=-1, pos=-1)
    result = run(model, sample(model.graph.split("train"), 1000), record=[first, last])
    return table(rows({"cosine": F.cosine_similarity(result[first], result[last]).mean().item()}))
