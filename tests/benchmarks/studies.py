"""Analysis beside the peers."""

from functools import partial
from types import SimpleNamespace

import pandas as pd
import torch

import lmc_interp as li
from lmc_interp.architectures.kernels import _HAS_ONEDNN, affine
from tests.benchmarks import peers
from tests.benchmarks.plain import Plain
from tests.benchmarks.timing import agree, compare

N_PAIRS, N_FACTS, N_UNRELATED = 120, 200, 100


def patching(size):
    model, pairs = size.model, size.model.kg.bridge_pairs(N_PAIRS)
    tensors = SimpleNamespace(
        tokens=model.to_tokens(pairs.recipient),
        donors=model.to_tokens(pairs.donor),
        answers=pairs.recipient.answers[:, None].to(model.device),
        donor_answers=pairs.donor.answers[:, None].to(model.device),
    )

    def ours(axis):
        swap = li.patch("resid" if axis == "pos" else "head", pairs.donor)
        over = {"layer": li.ALL, axis: li.ALL}
        return li.sweep(
            model, pairs.recipient, swap, over=over, metric=li.logit_diff(pairs.donor)
        ).data

    for axis in ("pos", "head"):
        sides = {
            "lmc_interp": partial(ours, axis),
            "TransformerLens, on our model": partial(peers.lens_grid, model, tensors, axis),
            "nnsight": peers.nnsight_grid(Plain(model), tensors, axis, model.config.n_heads),
            "pyvene": peers.pyvene_grid(Plain(model), tensors, axis, model.config.n_heads),
        }
        yield from compare(f"layer x {axis}", sides, size.repeats, agree(2e-3))


def editing(size):
    model, kg, count = size.model, size.model.kg, N_UNRELATED // 2
    facts, tails = li.sample_edits(kg, N_FACTS)
    # Random weights know no fact, so that gate would leave nothing to time.
    options = {"co_resident": False, "only_correct": size.is_trained}
    unrelated = kg.split("atomic")[1::37][:count] + kg.split("id")[1::73][:count]
    # Five strengths, around the one at which the median fact's edit first succeeds.
    middle = li.edit_row(model, facts, tails, overshoot=1).table["strength"].median()
    strengths = [middle * 2**power for power in range(-2, 3)]

    def ours():
        edits = li.edit_row(model, facts, tails, strength=strengths, overshoot=1)
        return edits.table, li.propagation(model, edits, unrelated=unrelated, **options).table

    # The peer is handed the probes that pass the gates, and need not find them.
    asked = ours()[1].query("kind == 'probe' and excluded.isna()")
    probes = [
        model.to_tokens(asked.loc[asked["edit"] == edit, "query"].tolist()).reshape(-1, 3)
        for edit in range(N_FACTS)
    ]

    def check(ours, theirs):
        (edits, table), (found, answers) = ours, theirs
        agree(1e-4 * middle)(edits["strength"].tolist(), found)
        table = table[edits["succeeded"].to_numpy()[table["edit"]]]
        table = table.query("kind != 'direct' and (kind != 'probe' or excluded.isna())")
        measured = torch.tensor(table["excluded"].isna().to_numpy())
        assert measured.double().mean() > 0.9, "The gates leave too little of the study."
        agree(0.5)(
            torch.tensor(pd.Index(kg.vocab.names).get_indexer(table["after"]))[measured],
            torch.cat(answers).cpu()[measured],
        )

    right_padded = model.to_tokens(unrelated, padding_side="right")
    loop = partial(
        peers.edit_run_restore,
        kg=kg,
        facts=facts,
        tails=tails,
        strengths=strengths,
        probes=probes,
        unrelated=right_padded,
    )
    sides = {"lmc_interp": ours} | {name: partial(loop, net) for name, net in _plain(model).items()}
    return compare(f"{N_FACTS} edits", sides, size.repeats, check)


def accuracy(size):
    model = size.model
    # At the paper's size a plain forward needs half an hour for them all: take whole entities.
    queries = model.kg.split("train")[: None if size.is_trained else 6000]
    answers, n_entities = queries.answers.to(model.device), model.kg.vocab.n_entities

    @torch.no_grad()
    def batched(network):
        logits = (network(batch) for batch in model.to_tokens(queries).split(512))
        return int(
            (torch.cat([part[:, :n_entities].argmax(1) for part in logits]) == answers).sum()
        )

    def check(ours, theirs):
        assert ours == theirs, (ours, theirs)

    sides = {"lmc_interp": lambda: li.accuracy(model, queries).hits}
    sides |= {name: partial(batched, network) for name, network in _plain(model).items()}
    return compare(f"{len(queries):,} compositions", sides, size.repeats, check)


def forward(size):
    tokens = size.model.to_tokens(size.model.kg.split("id")[::15][:256])
    sides = {"lmc_interp": partial(size.model, tokens)}
    sides |= {name: partial(net, tokens, slice(None)) for name, net in _plain(size.model).items()}
    with torch.no_grad():
        return compare("batch 256", sides, size.repeats * 40 if size.is_trained else 3, agree(2e-3))


def _plain(model):
    """Where the library has a faster kernel than torch's default, a peer gets that too."""
    with_kernel = {"plain, with our kernel": Plain(model, affine)} if _HAS_ONEDNN else {}
    return {"plain PyTorch": Plain(model), **with_kernel}
