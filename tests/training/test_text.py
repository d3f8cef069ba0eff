import math

import pytest
import torch

import lmc_interp as li
from lmc_interp.cli import main
from tests.byte_tokenizer import byte_tokenizer

LINES = [f"The {animal} sleeps in the barn." for animal in ("cow", "dog", "horse", "pig")] * 20
TOKENIZER = byte_tokenizer("\n".join(LINES))
TOML = f"""
base = "lmc-owt"
steps = 40
lr = 0.05
warmup_steps = 2
precision = "float32"
text = {{ batch = 2, validation_fraction = 0.1, tokenizer = "tokenizer" }}

[config]
d_model = 8
n_heads = 2
layers_per_step = 1
n_steps = 2
d_expert = 8
n_ctx = 7
d_vocab = {len(TOKENIZER)}
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "tiny.toml").write_text(TOML)
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/train.txt").write_text("\n\n".join(LINES), "utf-8-sig", newline="\r\n")


def test_the_perplexity_is_that_of_the_held_out_documents(capsys):
    main(["train", "tiny.toml", "--text", "corpus/train.txt"])
    assert "on 56 tokens" in capsys.readouterr().out
    model, tokenizer = li.load("runs/tiny/seed-0"), TOKENIZER
    blocks = torch.tensor(
        [[*tokenizer.encode(line), tokenizer.eos_token_id] for line in LINES[-8:]]
    )
    loss = torch.nn.functional.cross_entropy(model(blocks[:, :-1]).mT, blocks[:, 1:])
    perplexity = model.history.curve["perplexity"].iloc[-1]
    assert perplexity == pytest.approx(math.exp(loss.item()), rel=1e-3)
    assert perplexity < 5  # It starts near 270.


def test_a_run_knows_its_text_by_content(tmp_path):
    options = {"text": {"files": ["corpus/train.txt"]}, "steps": 1, "progress": False}
    for _ in ("trained", "found finished"):
        li.train("tiny.toml", "run", **options)
    (tmp_path / "corpus/train.txt").write_text("\n".join(LINES).replace("cow", "hen"))
    with pytest.raises(FileExistsError, match="its text was different"):
        li.train("tiny.toml", "run", **options)


@pytest.mark.parametrize("content", [b"", "café".encode("cp1252"), "cow".encode("utf-16")])
def test_a_file_that_cannot_be_read_is_named(tmp_path, content):
    (tmp_path / "saved.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=r"saved\.txt must be UTF-8 and not empty"):
        main(["train", "tiny.toml", "--text", "saved.txt"])


def test_a_full_disk_is_not_blamed_on_the_text(monkeypatch):
    def write_table(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr("datasets.arrow_writer.ArrowWriter.write_table", write_table)
    with pytest.raises(OSError, match="No space left"):
        li.train("tiny.toml", text={"files": ["corpus/train.txt"]})


def test_a_dataset_is_found_by_name():
    model = li.train("tiny.toml", text={"dataset": "corpus"}, steps=1, progress=False)
    assert model.history.curve["n_perplexity"].item() >= 56


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": {"n_ctx": 512}}, "0 validation blocks"),
        ({"config": {"d_vocab": 100}}, f"needs d_vocab = {len(TOKENIZER)}"),
        ({"stop_at_ood": 0.1}, "neither a graph nor stop_at_ood"),
    ],
)
def test_bad_settings_name_their_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        li.train("tiny.toml", text={"files": ["corpus/train.txt"]}, **changes)
