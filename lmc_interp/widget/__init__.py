"""Notebook widgets for trying edits."""

from lmc_interp.widget.explorer import Explorer
from lmc_interp.widget.opening import explore, opened
from lmc_interp.widget.text_explorer import TextExplorer

__all__ = ["Explorer", "TextExplorer", "explore", "opened"]
