"""The description of any PyTorch model in which one module repeats."""

from dataclasses import replace

from torch import nn

from lmc_interp.descriptions.description import Description, Point
from lmc_interp.descriptions.layer_parts import attention_modules, guessed_parts, listed_layers
from lmc_interp.descriptions.traced import Readout, calls_of, describe_traced, forward_of
from lmc_interp.descriptions.tracing import trace
from lmc_interp.modules import module_at


def describe_looped(model: nn.Module, repeating: str, readout: Readout | None) -> Description:
    """Each call of the module is a step. Its layers are those that it lists, or else itself."""
    forward, module = forward_of(model, readout), module_at(model, repeating)
    run = trace(model, forward)
    path = next((call.path for call in run.calls if call.module is module), None)
    if path is None:
        raise ValueError(f"The model never calls {repeating!r}. Name a module that has a forward.")
    steps = list(calls_of(run.calls, [path]))
    step, within = steps[0]
    if step.output.shape[:-1] != run.tokens.shape:
        raise ValueError(f"{repeating} does not give a tensor of [batch, pos, features].")
    inner = listed_layers(model, within, run)
    if len(inner) < 2 or any(len(attention_modules(layer, within)) != 1 for layer in inner):
        inner = []
    description = describe_traced(model, forward, run, inner or [path], guessed_parts)
    per_step = description.n_layers // len(steps)
    points, axes = dict(description.points), {"d_model": step.d_out}
    for number in range(len(steps)) if inner else ():  # A step is all that the module does.
        first, last, during = number * per_step, (number + 1) * per_step - 1, (path, number)
        entering, leaving = f"blocks.{first}.hook_resid_pre", f"blocks.{last}.hook_resid_post"
        points[entering] = Point(entering, path, axes, first, "input", during)
        points[leaving] = Point(leaving, path, axes, last, "output", during)
    # With padding on the right, no model needs to be told its positions.
    return replace(description, points=points, layers_per_step=per_step, padding="right")
