"""Runs in each tutorial's kernel: figures become HTML that uses the site's one plotly.js."""

import plotly.io as pio
from huggingface_hub.utils import disable_progress_bars
from plotly.io.base_renderers import MimetypeRenderer
from tqdm import auto, std
from transformers.utils import logging


class Fragment(MimetypeRenderer):
    def to_mimebundle(self, figure):
        return {"text/html": pio.to_html(figure, include_plotlyjs=False, full_html=False)}


pio.renderers["site"] = Fragment()
pio.renderers.default = "site"

# A progress bar that is a widget would make the page fetch scripts.
auto.tqdm = std.tqdm
disable_progress_bars()
logging.disable_progress_bar()
