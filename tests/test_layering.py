"""Imports run one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import lmc_interp

PACKAGE = Path(lmc_interp.__file__).parent
LEVELS = [
    {"atomic", "counting", "devices", "errors", "modules", "sites", "site_listing", "data"},
    {"tasks", "architectures"},
    {"descriptions"},
    {"engine"},
    {"interventions"},
    {"localization"},
    {"editing"},
    {"zoo"},
    {"training"},
    {"plot"},
    {"studies", "widget"},
    {"cli", "__main__"},
]


def imports_of(file):
    """What a module imports of the package, also within functions, but not just for annotations."""
    tree = ast.parse(file.read_text(encoding="utf-8"))
    tree.body = [
        n for n in tree.body if "TYPE_CHECKING" not in ast.unparse(getattr(n, "test", ast.Pass()))
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lmc_interp"):
            folder = PACKAGE.parent.joinpath(*node.module.split("."))
            for name in node.names:
                is_a_module = (folder / name.name).is_dir() or (folder / f"{name.name}.py").exists()
                yield f"{node.module}.{name.name}" if is_a_module else node.module


GRAPH = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): set(
        imports_of(file)
    )
    for file in PACKAGE.rglob("*.py")
}


def level_of(module):
    return next(number for number, names in enumerate(LEVELS) if module.split(".")[1] in names)


def test_there_is_no_circle():
    assert set(TopologicalSorter(GRAPH).static_order()) == set(GRAPH)


def test_no_module_imports_a_later_level():
    pairs = [(own, other) for own, others in GRAPH.items() if "." in own for other in others]
    assert len(pairs) > 300
    assert [pair for pair in pairs if level_of(pair[1]) > level_of(pair[0])] == []


def test_the_engine_knows_no_graph_and_no_kind_of_model():
    imported = set().union(*(GRAPH[m] for m in GRAPH if m.startswith("lmc_interp.engine")))
    kinds = ("graph", "text", "transformer", "native", "bridge", "hugging_face", "looped")
    assert [module for module in imported if module.endswith(kinds)] == []
