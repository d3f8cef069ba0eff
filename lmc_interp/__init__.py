"""Locate, patch and edit facts in looped and memory-augmented transformers."""

from lmc_interp import plot
from lmc_interp.architectures.config import Config
from lmc_interp.architectures.export import to_bridge
from lmc_interp.architectures.gpt2 import from_gpt2
from lmc_interp.architectures.parts import Loop, Memory
from lmc_interp.architectures.registry import get_config, register
from lmc_interp.architectures.transformer import Transformer, build
from lmc_interp.architectures.watching import HookPoint
from lmc_interp.counting import Rate, rates
from lmc_interp.data.facts import Chain, Fact
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.data.queries import Pairs, Queries
from lmc_interp.data.spans import FIRST_HOP, SUBJECT, Span, span
from lmc_interp.data.synthetic import generate_graph
from lmc_interp.descriptions.models import looped, queries, site_table, wrap
from lmc_interp.editing.case_files import read_cases
from lmc_interp.editing.cases import Case, Cases, TextProbes
from lmc_interp.editing.difference import difference
from lmc_interp.editing.edit import Edit, Edits
from lmc_interp.editing.joint import edit_jointly, forget
from lmc_interp.editing.probes import sample_edits
from lmc_interp.editing.propagation import propagation
from lmc_interp.editing.rank_one import edit_whitened
from lmc_interp.editing.report import Report
from lmc_interp.editing.rome import edit_rome
from lmc_interp.editing.rows import edit_row
from lmc_interp.engine.applied import applied
from lmc_interp.engine.attribution import attribute
from lmc_interp.engine.budget import memory_budget
from lmc_interp.engine.generation import generate
from lmc_interp.engine.gradients import gradients
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.metrics import (
    changes_from,
    correct,
    flips_to,
    log_probability,
    logit_diff,
    prediction,
    probability,
)
from lmc_interp.engine.result import Result
from lmc_interp.engine.run import run
from lmc_interp.engine.sweep import accuracy, score, sweep
from lmc_interp.interventions.baking import bake
from lmc_interp.interventions.experts import force, memory_off, suppress
from lmc_interp.interventions.functions import intervene
from lmc_interp.interventions.lesions import lesion
from lmc_interp.interventions.noising import noise
from lmc_interp.interventions.patching import ablate, add, answer_directions, patch
from lmc_interp.interventions.paths import patch_path
from lmc_interp.interventions.reading import read
from lmc_interp.interventions.rewrites import Rewrite
from lmc_interp.interventions.sources import mean
from lmc_interp.localization.causal import (
    bridge_substitution,
    expert_knockout,
    interchange,
)
from lmc_interp.localization.lens import hop_steps, logit_lens
from lmc_interp.localization.locate import Location, locate
from lmc_interp.localization.probes import confident_facts
from lmc_interp.localization.routing import co_residents, reuse, routing
from lmc_interp.localization.tracing import causal_trace
from lmc_interp.sites import ALL, Site, per_query
from lmc_interp.training.grid import train_grid
from lmc_interp.training.loop import train
from lmc_interp.training.recipe import Recipe
from lmc_interp.zoo.runs import models
from lmc_interp.zoo.saving import load, save
lazy import lmc_interp.studies as studies
lazy from lmc_interp.widget import explore

__all__ = [
    "ALL",
    "FIRST_HOP",
    "SUBJECT",
    "Case",
    "Cases",
    "Chain",
    "Config",
    "Edit",
    "Edits",
    "Fact",
    "HookPoint",
    "Intervention",
    "KnowledgeGraph",
    "Location",
    "Loop",
    "Memory",
    "Pairs",
    "Queries",
    "Rate",
    "Recipe",
    "Report",
    "Result",
    "Rewrite",
    "Site",
    "Span",
    "TextProbes",
    "Transformer",
    "ablate",
    "accuracy",
    "add",
    "answer_directions",
    "applied",
    "attribute",
    "bake",
    "bridge_substitution",
    "build",
    "causal_trace",
    "changes_from",
    "co_residents",
    "confident_facts",
    "correct",
    "difference",
    "edit_jointly",
    "edit_rome",
    "edit_row",
    "edit_whitened",
    "expert_knockout",
    "explore",
    "flips_to",
    "force",
    "forget",
    "from_gpt2",
    "generate",
    "generate_graph",
    "get_config",
    "gradients",
    "hop_steps",
    "interchange",
    "intervene",
    "lesion",
    "load",
    "locate",
    "log_probability",
    "logit_diff",
    "logit_lens",
    "looped",
    "mean",
    "memory_budget",
    "memory_off",
    "models",
    "noise",
    "patch",
    "patch_path",
    "per_query",
    "plot",
    "prediction",
    "probability",
    "propagation",
    "queries",
    "rates",
    "read",
    "read_cases",
    "register",
    "reuse",
    "routing",
    "run",
    "sample_edits",
    "save",
    "score",
    "site_table",
    "span",
    "studies",
    "suppress",
    "sweep",
    "to_bridge",
    "train",
    "train_grid",
    "wrap",
]
