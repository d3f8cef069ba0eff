"""ROME's scores on GPT-2, for docs/other-models.md: `python -m tests.benchmarks.rome`.

The facts and prompts are model-written.
"""

from tempfile import TemporaryDirectory

import torch
from transformer_lens.model_bridge import TransformerBridge

import lmc_interp as li

# Each country's language, then some of its cities.
COUNTRIES = {
    "France": "French Lyon Marseille Toulouse Nantes Bordeaux",
    "Germany": "German Munich Hamburg Stuttgart Cologne Dresden",
    "Italy": "Italian Milan Naples Turin Bologna Florence",
    "Spain": "Spanish Seville Valencia Bilbao Zaragoza Malaga",
    "Japan": "Japanese Osaka Kyoto Nagoya Sapporo Yokohama",
    "China": "Chinese Shanghai Guangzhou Wuhan Chengdu Nanjing",
    "Russia": "Russian Novosibirsk Volgograd Vladivostok Murmansk Sochi",
    "India": "Hindi Mumbai Jaipur Lucknow Pune Bhopal",
    "Turkey": "Turkish Izmir Antalya Bursa Istanbul Konya",
    "Poland": "Polish Krakow Gdansk Poznan Wroclaw Lodz",
    "Sweden": "Swedish Gothenburg Uppsala Malmo Stockholm Lund",
    "Brazil": "Portuguese Recife Curitiba Fortaleza Manaus Brasilia",
}
PROMPT = "{} is a city in the country of"
PARAPHRASES = ["To visit {}, you must travel to", "The people of {} are citizens of"]
LANGUAGE = "Most people in {} speak"

model = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
languages = {country: words.split()[0] for country, words in COUNTRIES.items()}
cities = {country: words.split()[1:] for country, words in COUNTRIES.items()}
asked = [li.Fact(city, PROMPT, country) for country in COUNTRIES for city in cities[country]]
answers = li.run(model, [fact.query for fact in asked]).names
facts = [fact for fact, answer in zip(asked, answers, strict=True) if answer == f" {fact.tail}"]
print(f"GPT-2 knows {len(facts)} of {len(asked)} facts.")

order = list(COUNTRIES)
tails = [order[(order.index(fact.tail) + 5) % len(order)] for fact in facts]
probes = [
    li.TextProbes(
        paraphrases=PARAPHRASES,
        neighbours=[PROMPT.format(city) for city in cities[fact.tail] if city != fact.head],
        two_hop=[(LANGUAGE, languages[fact.tail], languages[tail])],
    )
    for fact, tail in zip(facts, tails, strict=True)
]

# The model's own samples stand in for the web text that it was trained on.
torch.manual_seed(0)
starts = torch.full((192, 1), model.tokenizer.bos_token_id)
samples = model.generate(starts, max_new_tokens=64, stop_at_eos=False, top_k=200, verbose=False)
with TemporaryDirectory() as cache:
    corpus = model.tokenizer.batch_decode(samples[:, 1:])
    edits = li.edit_rome(model, facts, to=tails, corpus=corpus, cache=cache)

for name, scale in (("before", 0), ("after", 1)):
    gates = {"only_correct": False, "only_direct": False}
    report = li.propagation(model, edits.at(scale=scale), probes=probes, **gates)
    print(name, report.summary.round(3), sep="\n")
print(li.propagation(model, edits, probes=probes))
