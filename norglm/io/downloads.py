"""Downloads a small published file into memory, where the caller verifies its checksum."""

import requests

from norglm.errors import UserError

_TIMEOUT_SECONDS = 30


def download_bytes(url: str, max_bytes: int, alternative: str) -> bytes:
    """Return the content of `url`. `alternative` is the clause of an error message that says how to use a copy."""
    content = bytearray()
    try:
        with requests.get(url, timeout=_TIMEOUT_SECONDS, stream=True) as response:
            response.raise_for_status()
            for chunk in response.iter_content(1 << 16):
                content += chunk
                if len(content) > max_bytes:
                    raise UserError(
                        f"{url} sent over {max_bytes:,} bytes, so it is not the published file. Instead, {alternative}."
                    )
    except requests.RequestException as error:
        raise UserError(
            f"The download of {url} failed ({type(error).__name__}). Run `norglm download` on a machine with network "
            f"access, or {alternative}."
        ) from None
    return bytes(content)
