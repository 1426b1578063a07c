"""Files from the Hugging Face Hub."""

import os
import re
from typing import Any

from tqdm.auto import tqdm

from ddpm.errors import UserError, first_line


class _BarIfSlow(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)  # the Hub client's own addition to tqdm
        options.update(delay=2, leave=False)
        super().__init__(*arguments, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.n and self.format_dict["elapsed"] > self.delay:  # the client's redraws ignore the delay
            super().display(msg, pos)


def could_be_id(name: str) -> bool:
    """`owner/model`, unless `owner` is a folder here or is where runs go: then it is a mistyped path."""
    owner = name.split("/")[0]
    return bool(re.fullmatch(r"\w[\w-]*/\w[\w.-]*", name)) and owner != "runs" and not os.path.isdir(owner)


def download(repository: str, patterns: list[str], remedy: str = "Check the name, or the path, and the network") -> str:
    """The local folder that holds the matching files. With no network, an earlier download serves."""
    import huggingface_hub  # slow to import

    try:
        return huggingface_hub.snapshot_download(repository, allow_patterns=patterns, tqdm_class=_BarIfSlow)
    except Exception as error:  # the client's errors and those of its HTTP library share no base class
        raise UserError(
            f"Can't get '{repository}' from the Hugging Face Hub ({first_line(error)}). {remedy}."
        ) from None
