"""Recipe keys of a translation model."""

from pydantic import Field

from norglm.config.base import Config, Count, FixedByContent, Location
from norglm.inference.endpoint_config import EndpointConfig
from norglm.tasks.config import Name


class TranslatorConfig(Config):
    model: FixedByContent[Location]
    """Directory or hub id of a translation model, or the model's name at the endpoint."""
    target: FixedByContent[Name] = "eng_Latn"
    """The model's code for the target language."""
    prefix: FixedByContent[str | None] = None
    """Text prepended to each sentence. With an endpoint, it replaces the default instruction."""
    beams: FixedByContent[Count] = Field(4, le=16)
    """Number of beams in beam search."""
    endpoint: FixedByContent[EndpointConfig] = EndpointConfig()
