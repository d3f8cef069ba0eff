"""A Sphinx extension that links the library's names to the reference, wherever they stand."""

import re

from docutils import nodes
from sphinx.addnodes import pending_xref

import lmc_interp as li

PUBLIC = {
    *(set(li.__all__) - {"plot", "studies", "ALL", "SUBJECT", "FIRST_HOP"}),
    *(f"plot.{name}" for name in li.plot.__all__),
    *(f"studies.{name}" for name in li.studies.__all__),
}
# Bare, these words are more often a field, an argument or another library's function.
ONLY_WITH_PREFIX = {"correct", "generate", "load", "queries", "read", "save", "train"}


def _link(name, content):
    target = f"lmc_interp.{name}"
    return pending_xref("", content, refdomain="py", reftype="obj", reftarget=target)


def _link_names(app, doctree):
    for literal in list(doctree.findall(nodes.literal)):
        found = re.fullmatch(r"(li\.)?([\w.]+)(\(.*\))?", literal.astext())
        if not found or isinstance(literal.parent, nodes.reference | pending_xref | nodes.title):
            continue
        prefix, name, _ = found.groups()
        if name in (PUBLIC if prefix else PUBLIC - ONLY_WITH_PREFIX):
            literal.replace_self(_link(name, literal.deepcopy()))


def _list_names_in_code(app, doctree):
    """Code cannot hold links, so a page ends with a list of the names that its code uses."""
    if app.env.docname.startswith("api/"):
        return
    code = "\n".join(block.astext() for block in doctree.findall(nodes.literal_block))
    used = set(re.findall(r"\bli\.((?:plot\.|studies\.)?\w+)", code))
    for imported in re.findall(r"from lmc_interp import (.*)", code):
        used |= set(imported.split(", "))
    if names := sorted(used & PUBLIC, key=str.lower):
        paragraph = nodes.paragraph("", "", nodes.strong("", "In the reference:"))
        for name in names:
            paragraph += [nodes.Text(" "), _link(name, nodes.literal("", name))]
        doctree += paragraph


def setup(app):
    app.connect("doctree-read", _link_names)
    app.connect("doctree-read", _list_names_in_code)
    return {"parallel_read_safe": True}
