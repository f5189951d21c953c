"""Recipe keys of an OpenAI-compatible endpoint."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from norglm.config.base import Config, Count, Free, Secret
from norglm.tasks.config import Name


class EndpointConfig(Config):
    url: Secret[Name | None] = None
    """Base URL of an OpenAI-compatible API, such as `https://host/v1`."""
    identity: Name | None = None
    """Identifier that distinguishes the served model from others with the same name. Defaults to the URL, so set it
    from the start if the URL will change during the run."""
    chat: bool = True
    """Whether to use `/chat/completions`. False uses `/completions`, for a model without a chat template."""
    key_variable: Free[Secret[Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] | None]] = None
    """Name of the environment variable that contains the API key."""
    parallel: Free[Count] = Field(4, le=256)
    """Number of concurrent requests."""
    timeout_seconds: Free[float] = Field(120, gt=0)
    """Timeout of each request, in seconds."""
    retries: Free[int] = Field(6, ge=0, le=100)
    """Maximum number of retries of a request after transient errors."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "http://host")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or "@" in parts.netloc:
            raise ValueError("should look like https://host/v1, with no credentials or query string")
        return url
