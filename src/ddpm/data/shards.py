"""Choosing, among files that each hold many images, those of one split."""

import os
import re
from collections.abc import Sequence

from ddpm.data import splits
from ddpm.data.source import Source
from ddpm.io import files

# From this on, a shard's name says nothing about its split. Hugging Face adds a hash after the count.
ENDING = re.compile(r"(-\d+-of-\d+(-\w+)?)?\.(tfrecords?|parquet|tar|tgz|tbz2|txz)([.-][\w.-]*)?$", re.IGNORECASE)
# One request to an object store should fetch about this much.
REMOTE_BLOCK_BYTES = 2**23


def choose_shards(source: Source, paths: Sequence[str], validation: str | None) -> list[str]:
    """Sorted. Files that are also the `validation` set's are left out, unless all are."""
    held_out = {*map(files.real, files.matching(validation) or [validation])} if validation else set()
    if kept := [path for path in paths if held_out.isdisjoint(files.real(p) for p in (path, os.path.dirname(path)))]:
        source.without_validation, paths = len(kept) < len(paths), kept
        source.left_out = [*source.left_out, *["the validation files"] * source.without_validation]
    # A file holds many images, so its name counts as a folder's would.
    root = os.path.dirname(os.path.commonprefix(paths))  # noqa: RUF071
    folders = {path: tuple(ENDING.sub("", path[len(root) + 1 :]).split("/")) for path in paths}
    chosen, strays, others = splits.select(source.name, source.split, folders, paths)
    source.has_splits, source.left_out = others is not None, [*source.left_out, *(others or ()), *map(repr, strays)]
    return sorted(chosen)


def examples_in_a_block(path: str, example_bytes: float) -> int:
    """A local disk reads any one example as cheaply as its neighbours."""
    return max(1, int(REMOTE_BLOCK_BYTES // example_bytes)) if files.is_remote(path) else 1
