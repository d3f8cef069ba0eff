"""The pieces of HTML that the explorers are drawn with.

All that an explorer shows is HTML in a widget's value, which the kernel keeps whole. So a second
display, or a page that was reloaded, shows the same. A plotly widget is sent its changes one by
one, and loses those that came before it was drawn.
"""

from collections.abc import Iterable, Sequence
from html import escape

from lmc_interp.counting import Rate

SUCCESS, DAMAGE, NEUTRAL = "#009E73", "#D55E00", "#0072B2"
# Text keeps the theme's colour, and tints are translucent, so that dark themes work too.
_STYLE = """<style>
.lmc-view { line-height: 1.45; max-width: 100% }
.lmc-view .lmc-lead { font-size: 1.15em; margin: 0.7em 0 }
.lmc-view h4 { margin: 1em 0 0.2em }
.lmc-view p { margin: 0.2em 0 }
.lmc-view .lmc-wide, .lmc-view pre { overflow-x: auto; contain: inline-size }
.lmc-view table { border-collapse: separate; border-spacing: 2px; white-space: nowrap }
.lmc-view th, .lmc-view td { padding: 0.1em 0.5em; text-align: left }
.lmc-view thead th { border-bottom: 1px solid #8888; white-space: normal; vertical-align: bottom }
.lmc-view tbody th { font-weight: normal }
.lmc-view .lmc-chosen { outline: 2px solid currentColor; outline-offset: -2px }
.lmc-view summary { cursor: pointer; margin-top: 0.5em }
.lmc-view pre { line-height: 1.4 }
</style>"""


def page(*parts: str) -> str:
    """The value of one HTML widget."""
    return f'{_STYLE}<div class="lmc-view">{"".join(parts)}</div>'


def lead(sentence: str) -> str:
    return f'<p class="lmc-lead">{escape(sentence)}</p>'


def section(title: str, explanation: str, content: str) -> str:
    return f"<h4>{escape(title)}</h4><p>{escape(explanation)}</p>{content}"


def folded(summary: str, content: str) -> str:
    return f"<details><summary>{escape(summary)}</summary>{content}</details>"


def listing(code: str) -> str:
    return f'<h4>The same in code</h4><pre class="lmc-code">{escape(code)}</pre>'


def table(name: str, header: Sequence[object], rows: Iterable[tuple[str, Iterable[str]]]) -> str:
    """Each row is a title, and what `cell` gave for each further column."""
    top = "".join(f"<th>{escape(str(title))}</th>" for title in header)
    body = "".join(f"<tr><th>{escape(title)}</th>{''.join(cells)}</tr>" for title, cells in rows)
    return (
        f'<div class="lmc-wide"><table class="lmc-{name}">'
        f"<thead><tr>{top}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def cell(text: str, colour: str = NEUTRAL, share: float = 0, *, is_chosen: bool = False) -> str:
    """A table's cell, tinted the more the higher the share."""
    tint = f"color-mix(in srgb, {colour} {55 * share:.0f}%, transparent)"
    outline = ' class="lmc-chosen"' if is_chosen else ""
    return f'<td{outline} style="background:{tint}">{escape(text)}</td>'


def rate_cell(rate: Rate, colour: str, *, is_chosen: bool = False) -> str:
    if not rate.total:
        return cell("no data", is_chosen=is_chosen)
    # Even one moved answer in fifty should show.
    share = max(rate.value, 0.25) if colour == DAMAGE and rate.hits else rate.value
    return cell(f"{rate.hits}/{rate.total}", colour, share, is_chosen=is_chosen)
