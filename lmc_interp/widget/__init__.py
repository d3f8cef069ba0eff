"""A notebook widget for trying edits."""

from lmc_interp.widget.explorer import Explorer, explore

__all__ = ["Explorer", "explore"]
