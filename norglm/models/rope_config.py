"""The recipe's `rope` section, and a description of a model's RoPE. It imports neither torch nor transformers."""

from typing import Any, Literal

from pydantic import Field

from norglm.config.base import Config

FULL_ATTENTION = "full_attention"


class RopeConfig(Config):
    theta: float | None = Field(None, gt=1)
    """The RoPE base. By default 10,000 for a new Llama or Qwen3, and the model's own with `model`."""
    scaling: Literal["yarn"] | None = None
    """`yarn` [extends the context](continued.md#context-extension) of `model` to `architecture.context`."""

    @property
    def is_set(self) -> bool:
        return bool(self.theta or self.scaling)


def describe_rope(config_tree: dict[str, Any]) -> str:
    """Return a sentence about the maximum sequence length and RoPE in the contents of a config.json."""
    parameters = config_tree["rope_parameters"]
    scope = " in the full-attention layers" if FULL_ATTENTION in parameters else ""
    parameters = parameters.get(FULL_ATTENTION, parameters)
    factor = parameters.get("factor")
    scaling = f" and {parameters['rope_type']} scaling by a factor of {factor:g}" if factor else ""
    return (
        f"The maximum sequence length is {config_tree['max_position_embeddings']:,} tokens, "
        f"with a RoPE base of {parameters['rope_theta']:,.0f}{scaling}{scope}."
    )
