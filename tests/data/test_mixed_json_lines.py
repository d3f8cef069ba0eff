import pytest

import lmc_interp as li

LINES = ['["tail", "relation", "head"]', '{"head": "c", "relation": "r", "tail": "d"}']


@pytest.mark.parametrize("lines", [LINES, LINES[::-1]])
def test_objects_among_lists_are_refused(tmp_path, lines):
    file = tmp_path / "facts.jsonl"
    file.write_text("\n".join(lines), encoding="utf-8")
    with pytest.raises(ValueError, match="Line 2 mixes objects and lists"):
        li.KnowledgeGraph.from_file(file)
