"""Where a TransformerBridge keeps the weights of attention and the MLPs, under our names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Holder:
    """The module that has a parameter, and its name there."""

    module: nn.Module
    attribute: str

    @property
    def parameter(self) -> Tensor:
        """The parameter as it is kept."""
        return getattr(self.module, self.attribute)

    @property
    def weight(self) -> Tensor:
        """Its values, as [d_in, d_out] if it is a projection."""
        return self._turned(self.parameter).detach()

    def install(self, weight: Tensor) -> None:
        """Put a new parameter with these values in its place."""
        setattr(self.module, self.attribute, nn.Parameter(self._turned(weight).contiguous()))

    def _turned(self, weight: Tensor) -> Tensor:
        return weight.T if isinstance(self.module, nn.Linear) and weight.ndim == 2 else weight


def holders(blocks: Sequence[Any]) -> dict[str, Holder]:
    """Each weight that a lesion or an edit can change. Norms are not among them."""
    found = {}
    for layer, block in enumerate(blocks):
        # Where a layer has no MLP module, as in OPT, "mlp" wraps attention as well.
        seen: set[nn.Module] = set()
        for part in (name for name in ("attn", "mlp") if hasattr(block, name)):
            modules = dict(getattr(block, part).named_modules(memo=seen))
            for path, module in modules.items():
                # A bridge keeps a fused matrix that it has split, and no longer uses it.
                if (path.startswith("qkv") and "q" in modules) or "Norm" in type(module).__name__:
                    continue
                name = "values" if module is value_projection(block) else path.replace(".", "/")
                for attribute, _ in module.named_parameters(recurse=False):
                    found[f"blocks.{layer}.{part}.{name}.{attribute}"] = Holder(module, attribute)
    return found


def value_projection(block: Any) -> nn.Module | None:
    """The MLP's output projection, if it has just one."""
    return getattr(getattr(getattr(block, "mlp", None), "out", None), "original_component", None)
