"""A Sphinx extension that keeps the site from needing a network: local plotly.js, and MathML."""

from pathlib import Path

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from plotly.offline import get_plotlyjs


def _as_mathml(translator, node):
    translator.body.append(tex2mathml(node.astext(), as_block=isinstance(node, nodes.math_block)))
    raise nodes.SkipNode


def _add_plotly(app, page, template, context, doctree):
    if "Plotly.newPlot" in context.get("body", ""):
        # Furo puts scripts at the end of the page, after the figures that need this one.
        script = context["pathto"]("_static/plotly.min.js", True)
        context["body"] = f'<script src="{script}"></script>{context["body"]}'


def _write_plotly(app, error):
    if error is None:
        Path(app.outdir, "_static/plotly.min.js").write_text(get_plotlyjs(), encoding="utf-8")


def setup(app):
    app.add_html_math_renderer("mathml", (_as_mathml, None), (_as_mathml, None))
    app.connect("html-page-context", _add_plotly)
    app.connect("build-finished", _write_plotly)
    return {"parallel_read_safe": True}
