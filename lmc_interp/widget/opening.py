"""Which explorer suits some models, and how its code gets those models back."""

from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.editing.corpus import Corpus
from lmc_interp.plot.style import CELLS
from lmc_interp.widget.explorer import Explorer
from lmc_interp.widget.text_explorer import TextExplorer
from lmc_interp.zoo.saving import load

_numbers = count(1)
_opened: WeakValueDictionary[int, Explorer | TextExplorer] = WeakValueDictionary()


def explore(
    models: Model | str | Mapping[str, Model] | Iterable[Model | str] = tuple(CELLS),
    *,
    corpus: Corpus | None = None,
) -> Explorer | TextExplorer:
    """Try edits by hand in a notebook, and see which answers change.

    Args:
        models: One language model, or any number of models that share a graph. Give a model, a
            name for `load`, a list of those, or a dict from labels to models.
        corpus: For a language model, as in `edit_jointly`.

    Returns:
        A widget. Its `code` repeats what is on show.
    """
    number, given = next(_numbers), _labelled(models)
    loaded = {name: load(each) if isinstance(each, str) else each for name, each in given.items()}
    # We cannot know what the user calls a model, so the code asks the explorer for it.
    itself = f"li.widget.opened({number})"
    sources = {
        name: f"li.load({each!r})" if isinstance(each, str) else f"{itself}.models[{name!r}]"
        for name, each in given.items()
    }
    graphs = {view_of(model).task.vocabulary.kg for model in loaded.values()}
    explorer: Explorer | TextExplorer
    if graphs == {None} and len(loaded) == 1:
        explorer = TextExplorer(loaded, sources, corpus, f"{itself}.corpus")
    elif len(graphs) != 1 or None in graphs:
        raise ValueError("The explorer takes one language model, or models of the same graph.")
    elif corpus is not None:
        raise ValueError("A model with a graph takes no corpus.")
    else:
        explorer = Explorer(loaded, sources)
    _opened[number] = explorer
    return explorer


def opened(number: int) -> Explorer | TextExplorer:
    """One of this process's explorers, counted from 1."""
    if number not in _opened:
        raise LookupError(f"Explorer {number} is not open here. Put your own model in its place.")
    return _opened[number]


def _labelled(models: Any) -> dict[str, Any]:
    if isinstance(models, Mapping):
        return dict(models)
    if isinstance(models, str):
        return {models: models}
    if callable(models) or not isinstance(models, Iterable):  # Some modules can be iterated.
        return {"model": models}
    return {
        each if isinstance(each, str) else f"model {place}": each
        for place, each in enumerate(models, start=1)
    }
