"""Downloads from the Hugging Face Hub."""

from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

# A socket timeout is converted to a 32-bit count of milliseconds, which overflows at about 25 days.
_MAX_TIMEOUT_SECONDS = 24 * 60 * 60


def limit_hub_timeouts() -> None:
    """Cap HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT at one day, for every later download in this process.

    huggingface_hub passes both values to the socket unchecked. They override its `etag_timeout` arguments, so the
    cap has to be applied to its constants.
    """
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)


def download_hub_file(repository: str, filename: str) -> Path:
    """Return the cached path of `filename` in `repository` (OWNER/REPO), downloading it first if necessary."""
    limit_hub_timeouts()
    return Path(huggingface_hub.hf_hub_download(repository, filename))
