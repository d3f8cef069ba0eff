"""Edits of a language model on published cases: `python -m tests.benchmarks.cases FILE`.

It prints the processor time of the edit, with the statistics cached, and the report. With
`--method plain` it times MEMIT written plainly, one fact at a time. Defaults were chosen on
CounterFact's first 1,000 cases, so by default the cases start after those.
"""

import argparse
import resource
import time
import warnings

import torch

import lmc_interp as li
from lmc_interp.descriptions.views import view_of
from lmc_interp.editing.background import Background
from lmc_interp.editing.moments import with_ridge
from lmc_interp.editing.spreading import MEMIT_PREFIX_TOKENS
from lmc_interp.editing.wordings import sampled_prefixes
from tests.plain_editors import PlainEditor

parser = argparse.ArgumentParser()
parser.add_argument("file")
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--method", default="default")
parser.add_argument("--start", type=int, default=1000)
parser.add_argument("--count", type=int, default=200)
parser.add_argument("--batches", type=int, default=1)
parser.add_argument("--new-tokens", type=int, default=6, help="0 skips free generation")
parser.add_argument("--products", default="highest", help="'medium' multiplies in bfloat16")
options = parser.parse_args()

warnings.filterwarnings("ignore", ".*did not reach direct success")
model = li.load(options.model)
cases = li.read_cases(options.file)[options.start : options.start + options.count]
facts, tails = cases.facts, cases.tails
li.generate(model, "The", max_new_tokens=2)
torch.set_float32_matmul_precision(options.products)  # After the checks, which need float32.
torch.backends.cuda.enable_flash_sdp(options.products == "highest")  # Else it is slow on a CPU.
method = "memit" if options.method == "plain" else options.method
li.edit_jointly(model, facts[0], tails[0], method=method)  # Fills the cache.


def plain_memit():
    """On GPT-2."""
    view, copy, layers = view_of(model), li.load(options.model).model, range(5)
    found = Background().covariances(view, "mlp", layers)

    def layer_of(number):
        block = copy.transformer.h[number]
        return block, block.mlp.c_proj, block.mlp.c_proj.weight.data

    covariances = {layer: with_ridge(moment[0]) for layer, moment in found.items()}
    prefixes = sampled_prefixes(view, MEMIT_PREFIX_TOKENS)
    editor = PlainEditor(copy, model.tokenizer, layer_of, prefixes, covariances)
    editor.memit(facts, tails, layers, weight=len(covariances[0]))
    return li.difference(model, copy, facts, to=tails)


def in_batches():
    edit, size = None, -(-len(facts) // options.batches)
    for start in range(0, len(facts), size):
        part = slice(start, start + size)
        edit = li.edit_jointly(model, facts[part], tails[part], method=options.method, after=edit)
    return edit


start = time.process_time()
edit = plain_memit() if options.method == "plain" else in_batches()
seconds = time.process_time() - start
print(vars(options))
print(f"{seconds:.0f} processor seconds, {seconds / len(facts):.2f} for each fact", flush=True)
print(li.propagation(model, edit, probes=cases, new_tokens=options.new_tokens))
print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")
