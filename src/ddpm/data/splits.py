"""Telling training files from held-out ones by the names of their folders, or by their own."""

import collections
import os
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ddpm.data.source import check_split
from ddpm.errors import UserError

TRAIN, ALL = "train", "all"
SPLITS = {"train": TRAIN, "training": TRAIN, "trainval": TRAIN, "test": "test", "testing": "test"}
SPLITS |= {name: name for name in ("val", "valid", "validation", "eval", "holdout", "heldout")}
# These are words for other things too, so they count only where a neighbour differs in nothing else.
PAIRED_SPLITS = {"dev": "dev", "tr": TRAIN, "ts": "test"}
FILLER = "data|dataset|set|split|images?|imgs?"
ANY_SPLIT = re.compile("|".join(sorted(SPLITS, key=len, reverse=True)))
SPLIT_WORD = re.compile(f"(?:{FILLER})?({ANY_SPLIT.pattern})(?:{FILLER})?")
WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")
# A `test.png` among many photos makes no split.
LEAST_SHARE_OF_FILES = 0.05
REMEDY = (
    "Give the subfolder that you mean, rename it, or read everything with the split 'all' (data.split, or --split)."
)

Folders = tuple[str, ...]


class Mention(NamedTuple):
    """A split that a name mentions."""

    split: str
    rest: str
    """The name without it, such as "A" for "trainA"."""
    is_word: bool
    """Rather than a part of one, as in "latest"."""

    @property
    def stem(self) -> tuple[str, ...]:
        return _stem(self.rest)


class Selection(NamedTuple):
    chosen: dict[str, Folders]
    """The split's files, each with its folders less the split's name, so that classes match between splits."""
    strays: list[str]
    """Files that lie beside the splits."""
    others: list[str] | None
    """The other splits, described. None if there are no splits."""


def select(source: str, split: str, files: Mapping[str, Folders], counted: Collection[str]) -> Selection:
    """The `files` of one split. Only those that are `counted`, the pictures, decide what the splits are."""
    if split == ALL:
        return Selection(dict(files), [], None)
    own = mention(os.path.basename(source))
    settled = bool(own and own.is_word)
    by_folder = _divide_folders(source, collections.Counter(files[path] for path in counted), settled)
    if by_folder:
        placed = {path: by_folder.get(folders, (None, folders)) for path, folders in files.items()}
    elif not settled and (by_name := _divide_names(counted)):
        placed = {path: (by_name.get(path, TRAIN), folders) for path, folders in files.items()}
    else:
        return Selection(dict(files), [], None)

    strays = [path for path in counted if placed[path][0] is None]
    sizes = collections.Counter(name for path in counted if (name := placed[path][0]))
    if len(strays) > sizes.total():
        inside = os.path.dirname(min(path for path in counted if placed[path][0])) or min(sizes)
        raise UserError(
            f"'{source}' has splits, as in {inside!r}, but most of its files are in none, such as "
            f"{strays[0]!r}. {REMEDY}"
        )
    check_split(source, split, sorted(sizes), " Or give that split's own folder.")
    others = [f"the split '{name}' ({size:,} files)" for name, size in sorted(sizes.items()) if name != split]
    return Selection({path: folders for path, (name, folders) in placed.items() if name == split}, strays, others)


def mention(name: str) -> Mention | None:
    words = list(WORD.finditer(name))
    found = [(word, SPLITS[match[1]]) for word in words if (match := SPLIT_WORD.fullmatch(word[0].lower()))]
    is_word = bool(found)
    found = found or [(word, PAIRED_SPLITS[word[0].lower()]) for word in words if word[0].lower() in PAIRED_SPLITS]
    found = found or [(part, SPLITS[part[0]]) for part in ANY_SPLIT.finditer(name.lower())]
    splits = {split for _, split in found}
    if splits in ({TRAIN, "val"}, {TRAIN, "valid"}):  # the two together, as opposed to a test set
        splits = {TRAIN}
    if len(splits) != 1:
        return None
    rest = name[: found[0][0].start()] + name[found[-1][0].end() :]
    return Mention(splits.pop(), rest.strip(" _-.()"), is_word)


def _stem(name: str) -> tuple[str, ...]:
    """The words that say what a folder holds. Numbers, single letters and words like "set" don't."""
    words = (word.lower() for word in WORD.findall(name))
    return tuple(word for word in words if len(word) > 1 and not re.fullmatch(f"{FILLER}|of", word))


def _clear_mentions(names: Collection[str]) -> dict[str, Mention]:
    """The names that are splits: those that say nothing else, and those that differ from a neighbour only in that."""
    mentions = {name: found for name in names if (found := mention(name))}
    if any("invalid" in name.lower() for name in names):
        mentions = {name: found for name, found in mentions.items() if found.split != "valid"}
    splits_by_stem = collections.defaultdict(set)
    for found in mentions.values():
        splits_by_stem[found.stem if found.is_word else found.rest.lower() or ()].add(found.split)
    plain = {(), *(_stem(name) for name in names if name not in mentions)}

    def is_clear(found: Mention) -> bool:
        if found.is_word:
            return found.stem in plain or len(splits_by_stem[found.stem]) > 1
        return found.rest != "s" and len(splits_by_stem[found.rest.lower() or ()]) > 1

    return {name: found for name, found in mentions.items() if is_clear(found)}


def _divide_folders(
    source: str, sizes: Mapping[Folders, int], settled: bool
) -> dict[Folders, tuple[str | None, Folders]]:
    """Each folder's split and its path without the split's name. Empty if there are no splits.

    Once a split is `settled`, a name that only mentions one, such as "test_tube", is a class.
    """
    splits: dict[Folders, str | None] = dict.fromkeys(sizes, TRAIN)
    renamed, divided = {folders: list(folders) for folders in sizes}, False
    for depth in range(max(map(len, sizes), default=0)):
        names = {
            folders: folders[depth] if len(folders) > depth else "" for folders in sizes if splits[folders] == TRAIN
        }
        clear = _clear_mentions(set(names.values()) - {""})
        # With no folder for training, all that is not held out is for training.
        others = None if any(found.split == TRAIN for found in clear.values()) else TRAIN
        level = {folders: clear[name].split if name in clear else others for folders, name in names.items()}
        divides = len(set(level.values()) - {None}) > 1
        if not (settled or divided or (divides and others is None)):
            _refuse_doubt(source, names, clear, sizes)
        if divides:
            splits, divided = splits | level, True
            for folders in (folders for folders, name in names.items() if name in clear):
                renamed[folders][depth] = clear[names[folders]].rest
    return {folders: (splits[folders], tuple(filter(None, renamed[folders]))) for folders in sizes if divided}


def _refuse_doubt(
    source: str, names: Mapping[Folders, str], clear: Mapping[str, Mention], sizes: Mapping[Folders, int]
) -> None:
    """With no training folder beside it, a name may mean held-out images or a class."""
    mentions = {name: found for name in set(names.values()) if (found := mention(name))}
    held_out = {name for name, found in mentions.items() if found.is_word and found.split != TRAIN}
    if held_out == set(names.values()) or any("invalid" in name.lower() for name in names.values()):
        return
    share = sum(sizes[folders] for folders, name in names.items() if name in held_out) / sum(
        map(sizes.__getitem__, names)
    )
    if doubtful := held_out if share >= 0.5 else held_out - clear.keys():
        raise UserError(f"In '{source}', {min(doubtful)!r} may be held out from training, or may be a class. {REMEDY}")


def _divide_names(paths: Collection[str]) -> dict[str, str]:
    """The held-out files' splits, where files are named like train_001.png and test_001.png."""
    names = {path: os.path.splitext(os.path.basename(path))[0] for path in paths if ANY_SPLIT.search(path.lower())}
    mentions = {path: found for path, name in names.items() if (found := mention(name)) and found.is_word}
    paired = any(found.split == TRAIN for found in mentions.values())
    marked = {path: found.split for path, found in mentions.items() if paired or not found.stem}
    held_out = {path: split for path, split in marked.items() if split != TRAIN}
    enough = len(marked) >= max(2, LEAST_SHARE_OF_FILES * len(paths)) and len(held_out) < len(paths)
    return held_out if enough else {}
