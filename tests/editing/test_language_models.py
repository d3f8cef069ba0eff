"""Joint edits of tiny language models. Each word is one token."""

import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM

import lmc_interp as li
from lmc_interp import Fact, Site
from lmc_interp.cli import main
from lmc_interp.descriptions.views import view_of
from lmc_interp.editing.background import Background
from lmc_interp.editing.corpus import Cache, corpus_blocks
from lmc_interp.editing.moments import with_ridge
from lmc_interp.editing.rome import PREFIX_TOKENS
from lmc_interp.editing.spreading import MEMIT_PREFIX_TOKENS, METHODS
from lmc_interp.editing.wordings import sampled_prefixes
from tests.families import (
    EVERY_FAMILY,
    ids,
    tiny_bridge,
    tiny_language_model,
    tiny_model,
    tiny_tokenizer,
)
from tests.helpers import close, differ, weights_hash
from tests.plain_editors import PlainEditor
from tests.plain_hooks import Plain

pytestmark = [
    pytest.mark.usefixtures("always_resuming"),
    pytest.mark.filterwarnings("ignore:.*did not reach direct success"),
]

FACTS = [Fact(f"w{n} w{n + 1}", "w5 {} w6", "w20") for n in (10, 14, 30, 36)]
TAILS = ["w41", "w42 w43", "w44", "w45"]
CORPUS = [" ".join(f"w{4 + (7 * i + j * j) % 60}" for j in range(20)) for i in range(20)]
# In a random model, little passes from one token to the next.
LAST = Site("mlp", layer=[0, 1], pos=-1)
WIDE = {"intermediate_size": 512}


@pytest.fixture(scope="module")
def llama():
    return tiny_language_model(**WIDE)


@pytest.fixture(autouse=True)
def light_background(monkeypatch):
    """A tiny model's keys are much like those of its corpus, and could not outweigh them."""
    monkeypatch.setitem(vars(METHODS["default"]), "background", 0.04)


def edited(model, facts=FACTS, to=TAILS, **options):
    return li.edit_jointly(model, facts, to, **{"corpus": CORPUS} | options)


def gains(model, edit, facts=FACTS, to=TAILS):
    """In the log probability of the new tails."""
    after, before = (
        li.score(model, facts, *e, metric=li.log_probability(to)) for e in ([edit], [])
    )
    return after - before


def plain_editor(model, prefix_tokens, ridge):
    view, twin = view_of(model), tiny_model("llama", **WIDE)

    def layer_of(number):
        block = twin.model.layers[number]
        return block, block.mlp.down_proj, block.mlp.down_proj.weight.data.T

    found = Background(CORPUS).covariances(view, "mlp", [0, 1])
    covariances = {n: with_ridge(c[0], ridge) if ridge else c[0].double() for n, c in found.items()}
    prefixes = sampled_prefixes(view, prefix_tokens)
    return PlainEditor(twin, model.tokenizer, layer_of, prefixes, covariances)


@pytest.mark.parametrize("method", ["memit", "alphaedit", "finetune", "rome"])
def test_a_published_method_equals_its_plain_implementation(llama, method):
    plain = plain_editor(
        llama,
        PREFIX_TOKENS if method == "rome" else MEMIT_PREFIX_TOKENS,
        {"memit": torch.median, "rome": torch.mean}.get(method),
    )
    if method == "rome":
        fact = Fact("w10 w11", "w5 {}", "w20")
        plain.rome(fact, "w41", layer=1)
        edit = li.edit_rome(llama, fact, "w41", corpus=CORPUS)
    elif method == "finetune":
        plain.finetune(FACTS, TAILS, layer=0)
        edit = edited(llama, method=method)
    else:
        weight = [WIDE["intermediate_size"]] if method == "memit" else []
        getattr(plain, method)(FACTS, TAILS, [0, 1], *weight)
        edit = edited(llama, method=method)
    ours, theirs, before = (
        torch.cat([p.detach().flatten() for p in each.parameters()])
        for each in (li.bake(llama, edit).model, plain.model, llama.model)
    )
    assert (ours - theirs).norm() < 0.02 * (theirs - before).norm()


def test_the_fisher_matrix_is_that_of_plain_gradients(tmp_path):
    view, twin, seen = view_of(tiny_language_model()), tiny_model("llama"), []
    blocks = corpus_blocks(view, CORPUS, 1000).tokens
    twin.model.layers[1].register_forward_hook(lambda _, __, output: seen.append(output))
    chances = twin(blocks).logits[:, :-1].log_softmax(dim=2).gather(2, blocks[:, 1:, None])
    gradients = torch.autograd.grad(chances.sum(), seen)[0][:, 1:].flatten(end_dim=1)
    background, point = Background(CORPUS, cache=Cache(tmp_path)), "blocks.1.hook_resid_post"
    for _ in ("measured", "cached"):
        found = background.fisher(view, "mlp", view.description.point(point))
        close(found, gradients.T @ gradients, atol=1e-4 * found.max())
    assert len(list(tmp_path.iterdir())) == 1


def test_the_covariance_is_that_of_the_corpus_and_is_measured_once(tmp_path):
    model, plain, calls = tiny_language_model(), Plain("llama"), []
    background = Background(CORPUS, cache=Cache(tmp_path))
    found = background.covariances(view_of(model), "mlp", [0, 2])
    blocks = corpus_blocks(view_of(model), CORPUS, 1000).tokens
    keys = torch.stack([plain.read(block, "neuron", 2) for block in blocks.tolist()])
    keys[:, 0] *= (blocks.shape[1] / 1024) ** 0.5
    close(found[2][0], keys.flatten(end_dim=1).T @ keys.flatten(end_dim=1) / blocks.numel(), 1e-4)
    with model.model.model.embed_tokens.register_forward_hook(lambda _, x, y: calls.append(len(y))):
        close(background.covariances(view_of(model), "mlp", [2])[2], found[2])
        assert calls == [1]
    lesioned = view_of(li.bake(model, li.lesion("attention")))
    differ(background.covariances(lesioned, "mlp", [2])[2], found[2])


def test_without_a_corpus_the_model_writes_one_once(tmp_path):
    model = tiny_language_model()
    first = li.edit_jointly(model, FACTS, TAILS, cache=tmp_path, corpus_tokens=2000)
    written = {file: file.stat().st_mtime_ns for file in tmp_path.iterdir()}
    again = li.edit_jointly(model, FACTS, TAILS, cache=tmp_path, corpus_tokens=2000)
    assert {file: file.stat().st_mtime_ns for file in tmp_path.iterdir()} == written
    assert len(list(tmp_path.glob("own-text-*.json"))) == 1
    assert first.terms.keys.equal(again.terms.keys)


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_every_family_takes_a_joint_edit_that_equals_its_baked_copy(name):
    model = tiny_language_model(name)
    before, edit = weights_hash(model.model), edited(model)
    assert gains(model, edit).mean() > 0.1
    close(
        li.run(li.bake(model, edit), FACTS).answer_logits,
        li.run(model, FACTS, edit).answer_logits,
        1e-3,
    )
    assert weights_hash(model.model) == before
    assert all(parameter.grad is None for parameter in model.model.parameters())


@pytest.mark.parametrize("method", ["default", "memit", "alphaedit", "finetune"])
@pytest.mark.parametrize("kind", ["bridge", "experts", "looped", "bfloat16"])
def test_every_method_works_on_every_kind_of_model(kind, method):
    if kind == "bridge":
        model = tiny_bridge("llama")
    elif kind == "experts":
        model = tiny_language_model("qwen2_moe")
    elif kind == "bfloat16":
        model = li.wrap(tiny_model("llama").bfloat16(), tiny_tokenizer())
    else:
        inner = tiny_model("llama")
        inner.model.layers = torch.nn.ModuleList([inner.model.layers[0]] * 3)
        model = li.looped(inner, "model.layers.0", tokenizer=tiny_tokenizer())
    key_at = Site("memory" if kind == "experts" else "mlp", pos=-1)
    with torch.inference_mode():
        edit = edited(model, FACTS[:1], TAILS[:1], method=method, corpus_tokens=24, key_at=key_at)
    assert gains(model, edit, FACTS[:1], TAILS[:1]) > 0
    assert li.propagation(model, edit, text=CORPUS, text_tokens=64).rate("efficacy").total == 1


def test_key_at_chooses_the_layers_and_the_token(llama):
    edit = edited(llama, key_at=Site("mlp", layer=2, pos=-1))
    assert edit.terms.layers.tolist() == [2] * 4
    assert gains(llama, edit).min() > 0.5
    # Nothing follows the last layer, so no write at the subject can reach the answer.
    assert not edited(llama, key_at=Site("mlp", layer=2)).terms.values.any()
    assert not li.edit_rome(
        llama, FACTS[0], "w41", corpus=CORPUS, key_at=Site("mlp", layer=2)
    ).succeeded


def drift(model, edit, queries):
    after, before = (li.run(model, queries, *e).answer_logits for e in ([edit], []))
    return (after - before).norm()


def test_preserved_prompts_move_less(llama):
    similar = [Fact(f"w{n} w11", "w5 {} w6", "w20") for n in range(50, 58)]
    told, untold = (edited(llama, preserve=given) for given in (similar, None))
    assert drift(llama, told, similar) < 0.5 * drift(llama, untold, similar)


@pytest.mark.parametrize("is_baked", [False, True])
def test_a_later_edit_spares_the_earlier_ones(llama, is_baked):
    first, close_by = edited(llama), [Fact(f"w50 {f.head}", f.relation, f.tail) for f in FACTS]
    baked, unaware = li.bake(llama, first), tiny_language_model(**WIDE)
    unaware.model.load_state_dict(baked.model.state_dict())
    if is_baked:
        both = li.bake(baked, edited(baked, close_by, "w55"))
    else:
        edit = edited(llama, close_by, "w55", after=first)
        both = li.bake(llama, edit)
        assert edit.facts == (*FACTS, *close_by)
    moved = li.run(both, FACTS).answer_logits - li.run(baked, FACTS).answer_logits
    assert moved.norm() < 0.7 * drift(unaware, edited(unaware, close_by, "w55"), FACTS)


def test_a_fact_is_edited_again_and_undone(llama):
    first = edited(llama, key_at=LAST)
    again = edited(llama, FACTS[0], "w50", after=first, key_at=LAST)
    assert dict(zip(again.facts, again.to, strict=True)) == dict(
        zip(FACTS, ["w50", *TAILS[1:]], strict=True)
    )
    assert gains(llama, again, FACTS, ["w50", *TAILS[1:]]).min() > 0.1
    undone = first.without(FACTS[0])
    assert drift(llama, undone, FACTS[0]) < 0.15 * drift(llama, first, FACTS[0])
    close(gains(llama, undone)[1:], gains(llama, first)[1:], atol=0.3)
    assert drift(llama, first.without(FACTS), FACTS) == 0
    with pytest.raises(ValueError, match="does not change"):
        undone.without(FACTS[0])
    with pytest.raises(ValueError, match="no write of its own"):
        edited(llama, method="finetune").without(FACTS[0])


def test_a_fact_is_taught_and_forgotten(llama):
    new = [Fact(fact.head, fact.relation, tail) for fact, tail in zip(FACTS, TAILS, strict=True)]
    taught = edited(llama, new, None, key_at=LAST)
    assert gains(llama, taught).min() > 0.1
    assert li.propagation(llama, taught, text_tokens=0).direct == taught.direct
    said = li.run(llama, FACTS).names
    known = [Fact(fact.head, fact.relation, tail) for fact, tail in zip(FACTS, said, strict=True)]
    forgotten = li.forget(llama, known, corpus=CORPUS)
    assert li.accuracy(llama, known) == forgotten.direct == li.Rate(4, 4)
    assert li.accuracy(li.bake(llama, forgotten), known).hits == 0
    assert li.propagation(llama, forgotten, text_tokens=0).direct == li.Rate(4, 4)


def test_the_published_measures_equal_plain_passes():
    model, plain = tiny_language_model(), Plain("llama")
    edit = edited(model, overshoot=2)
    baked = Plain("llama")
    baked.model.load_state_dict(li.bake(model, edit).model.state_dict())
    question = ["w7 {} w8", "w9 {} w8"]
    said = " ".join(f"w{t}" for t in baked.greedy(ids(f"w9 {FACTS[0].head} w8"), 2))
    probes = li.TextProbes(
        paraphrases=["w7 w8 {} w6"],
        neighbours=["w5 w50 w6", "w5 w51 w6"],
        two_hop=[(question, "w60", said)],
        place="hop 1 of 2",
    )
    report = li.propagation(model, edit, probes=probes, text=CORPUS, text_tokens=64)

    def prefers_new(reference, templates):
        def score(prompt, answer):
            return reference.log_probability(ids(prompt), ids(answer)) / len(ids(answer))

        asked = [
            (t.replace("{}", f.head), new)
            for f, new in zip(FACTS, TAILS, strict=True)
            for t in templates
        ]
        return [bool(score(prompt, new) > score(prompt, "w20")) for prompt, new in asked]

    for reference, before in ((plain, True), (baked, False)):
        assert report.rate("efficacy", before=before) == li.Rate.of(
            prefers_new(reference, ["w5 {} w6"])
        )
        assert report.rate("paraphrase", before=before) == li.Rate.of(
            prefers_new(reference, probes.paraphrases)
        )
        kept = [not new for new in prefers_new(reference, probes.neighbours)]
        assert report.rate("neighbourhood", before=before) == li.Rate.of(kept)
        blocks = corpus_blocks(view_of(model), CORPUS, 64).tokens
        perplexity = reference.model(blocks, labels=blocks).loss.exp().item()
        close(report.perplexity.before if before else report.perplexity.after, perplexity, 0.01)
    answered = [
        any(baked.greedy(ids(q.format(f.head)), 2) == ids(said) for q in question) for f in FACTS
    ]
    assert report.rate("multi-hop", "hop 1 of 2") == li.Rate.of(answered)
    assert answered[0]
    texts = li.generate(model, FACTS, edit, max_new_tokens=7)
    in_text = [
        f" {new} " in " ".join(["", *text.split()[: 5 + len(ids(new))], ""])
        for new, text in zip(TAILS, texts, strict=True)
    ]
    assert report.rate("generated") == li.Rate.of(in_text)


def test_several_edits_and_anybodys_copy_are_measured_like_one_edit(llama):
    parts = [edited(llama, FACTS[:2], TAILS[:2]), edited(llama, FACTS[2:], TAILS[2:])]
    copy = tiny_model("llama", **WIDE)
    copy.load_state_dict(li.bake(llama, *parts).model.state_dict())
    options = {"probes": li.TextProbes(paraphrases=["w7 {} w6"]), "text": CORPUS, "text_tokens": 64}
    ours = li.propagation(llama, parts, **options)
    theirs = li.propagation(llama, li.difference(llama, copy, FACTS, to=TAILS), **options)
    assert ours.summary.equals(theirs.summary)
    close(*(report.table["margin_after"].tolist() for report in (ours, theirs)), 1e-3)

    copy.model.norm.weight.data *= 2
    copy.model.embed_tokens.weight.data[10] = 0
    edit = li.difference(llama, copy, FACTS, to=TAILS)
    expected = li.run(li.wrap(copy, llama.tokenizer), FACTS).answer_logits
    close(li.run(llama, FACTS, edit).answer_logits, expected, 1e-4)
    close(li.run(li.bake(llama, edit), FACTS).answer_logits, expected, 1e-4)
    with li.applied(llama, edit):
        close(li.run(llama, FACTS).answer_logits, expected, 1e-4)
    with pytest.raises(ValueError, match="no copies of one model"):
        li.difference(llama, tiny_model("gpt2"), FACTS, to=TAILS)
    with pytest.raises(ValueError, match="edited in place"):
        li.difference(llama, llama.model, FACTS, to=TAILS)


@pytest.mark.parametrize("method", ["default", "finetune"])
def test_an_edit_and_its_report_save_and_load(llama, method, tmp_path):
    edit = edited(
        llama, [*FACTS[:3], Fact("w36", "w5 {}", "w20", aliases=["w21"])], method=method
    ).at(scale=2)
    report = li.propagation(llama, edit, probes=li.TextProbes(paraphrases=["w7 {}"]), text=CORPUS)
    li.save(edit, tmp_path / "edit")
    li.save(report, tmp_path / "report")
    loaded_edit, loaded_report = li.load(tmp_path / "edit"), li.load(tmp_path / "report")
    assert (loaded_edit.facts, repr(loaded_edit)) == (edit.facts, repr(edit))
    assert loaded_edit.table.equals(edit.table)
    assert li.run(llama, FACTS, loaded_edit).answer_logits.equal(
        li.run(llama, FACTS, edit).answer_logits
    )
    assert repr(loaded_report) == repr(report)
    assert loaded_report.table.to_csv() == report.table.to_csv()
    with pytest.raises(ValueError, match="made for another model"):
        li.run(tiny_language_model("gpt2", vocab_size=70), FACTS, loaded_edit)
    with pytest.raises(FileExistsError, match="another edit"):
        li.save(edit.at(scale=3), tmp_path / "edit")
    with pytest.raises(FileExistsError, match="something else"):
        li.save(report, tmp_path / "edit", overwrite=True)
    assert repr(pickle.loads(pickle.dumps(report))) == repr(report)


def test_a_baked_model_saves_as_transformers_opens_it_and_remembers_its_edits(llama, tmp_path):
    edit = edited(llama)
    (tmp_path / "notes.txt").write_text("mine")
    li.save(li.bake(llama, edit), tmp_path)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tmp_path)(
            torch.tensor([ids(FACTS[0].query)])
        ).logits
    close(logits[:, -1], li.run(llama, FACTS[0], edit).answer_logits, 1e-4)
    with pytest.raises(ValueError, match="already holds an edit"):
        li.bake(li.load(tmp_path), edit)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        li.save(llama, tmp_path)
    li.save(llama, tmp_path, overwrite=True)
    close(li.run(li.load(tmp_path), FACTS).answer_logits, li.run(llama, FACTS).answer_logits)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(TypeError, match="only Hugging Face's are saved"):
        li.save(tiny_bridge("llama"), tmp_path / "bridge")


def test_the_command_writes_the_model_the_edit_and_a_report(llama, tmp_path, capsys):
    li.save(llama, tmp_path / "llama")
    rows = [
        f"{f.head},{f.query},{f.tail},{new},w7 {{}} w6" for f, new in zip(FACTS, TAILS, strict=True)
    ]
    (tmp_path / "cases.csv").write_text(
        "\n".join(["subject,prompt,answer,new_answer,paraphrase", *rows])
    )
    (tmp_path / "corpus.txt").write_text("\n".join(CORPUS))
    given = [tmp_path / "llama", tmp_path / "cases.csv", "--out", tmp_path / "out"]
    arguments = ["edit", *map(str, given), "--corpus", str(tmp_path / "corpus.txt")]
    main(arguments)
    edit, model, report = (li.load(tmp_path / "out" / name) for name in ("edit", "model", "report"))
    close(li.run(model, FACTS).answer_logits, li.run(llama, FACTS, edit).answer_logits, 1e-4)
    assert (edit.facts, report.rate("paraphrase").total) == (tuple(FACTS), 4)
    assert repr(report) in capsys.readouterr().out
    with pytest.raises(SystemExit, match="has results"):
        main(arguments)


def test_a_corpus_may_be_a_dataset_or_a_parquet_file(llama, tmp_path):
    from datasets import Dataset, DatasetDict

    dataset = Dataset.from_dict({"id": range(20), "content": CORPUS})
    dataset.to_parquet(tmp_path / "corpus.parquet")
    for config in ("a", "b"):
        dataset.to_parquet(tmp_path / "set" / f"{config}.parquet")
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.parquet\n" for name in "ab")
    (tmp_path / "set" / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    expected = corpus_blocks(view_of(llama), CORPUS, 1000).tokens
    for corpus in (
        dataset,
        dataset["content"],
        tmp_path / "corpus.parquet",
        f"{tmp_path / 'set'}:b",
    ):
        assert corpus_blocks(view_of(llama), corpus, 1000).tokens.equal(expected)
    with pytest.raises(ValueError, match="set:CONFIG"):
        corpus_blocks(view_of(llama), tmp_path / "set", 1000)
    with pytest.raises(TypeError, match="splits as the corpus: train"):
        corpus_blocks(view_of(llama), DatasetDict(train=dataset), 1000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "memt"}, "Did you mean 'memit'"),
        ({"to": ["w41"]}, "1 new tails for 4 facts"),
        ({"to": ""}, "use `forget`"),
        ({"facts": FACTS[:1] * 2, "to": ["w41", "w42"]}, "Two edits conflict"),
        ({"key_at": Site("mlp", pos=1)}, "count from the end"),
        ({"method": "finetune", "preserve": ["w5"]}, "takes no `preserve`"),
        ({"corpus": [""]}, "corpus has no text"),
    ],
)
def test_a_bad_request_names_its_cause(llama, options, message):
    with pytest.raises(ValueError, match=message):
        edited(llama, **options)
