"""Telling training files from held-out ones by the names of their folders, or by their own."""

import collections
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ddpm.data.source import check_split
from ddpm.errors import UserError

TRAIN, TRAINVAL, ALL = "train", "trainval", "all"
VALIDATION = {"val", "valid", "validate", "validation"}
SPLITS = {"training": TRAIN, "testing": "test", "evaluation": "eval", "heldout": "holdout"}
SPLITS |= {name: name for name in (TRAIN, TRAINVAL, "test", "eval", "holdout", *VALIDATION)}
# These are words for other things too, so they count only where a neighbour differs in nothing else.
PAIRED_SPLITS = {"dev": "dev", "tr": TRAIN, "ts": "test"}
FILLER = "data|dataset|set|split|images?|imgs?"
ANY_SPLIT = re.compile("|".join(sorted(SPLITS, key=len, reverse=True)))
SPLIT_WORD = re.compile(f"(?:{FILLER})?({ANY_SPLIT.pattern})(?:{FILLER})?")
WORD = re.compile(r"(?i:h[eo]ld[ _-]?out)|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")
# A `test.png` among many photos makes no split.
LEAST_SHARE_OF_FILES = 0.05
REMEDY = "Give the subfolder that you mean, or rename it. To train on everything, set data.split to 'all'."

Folders = tuple[str, ...]


class AmbiguousSplits(UserError):
    pass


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
    settled = bool(own and own.is_word and not own.stem)
    by_folder = _divide_folders(source, collections.Counter(files[path] for path in counted), settled)
    if by_folder:
        placed = {path: by_folder.get(folders, (None, folders)) for path, folders in files.items()}
    elif by_name := _divide_names(counted):
        placed = {path: (by_name.get(path, TRAIN), folders) for path, folders in files.items()}
    else:
        return Selection(dict(files), [], None)

    strays = [path for path in counted if placed[path][0] is None]
    sizes = collections.Counter(name for path in counted if (name := placed[path][0]))
    if len(strays) > sizes.total():
        inside = os.path.dirname(min(path for path in counted if placed[path][0])) or min(sizes)
        raise AmbiguousSplits(
            f"'{source}' has splits, as in {inside!r}, but most of its files are in none, such as "
            f"{strays[0]!r}. {REMEDY}"
        )
    check_split(source, split, sorted(sizes), " Or give that split's own folder.")
    others = [f"the split '{name}' ({size:,} files)" for name, size in sorted(sizes.items()) if name != split]
    return Selection({path: folders for path, (name, folders) in placed.items() if name == split}, strays, others)


def select_marked(source: str, split: str, marks: Sequence[str | None]) -> tuple[list[bool], list[str]] | None:
    """Given each example's split: which are in `split`, and the others, described. None if all have one."""
    meanings = {mark: found.split if (found := mention(mark)) else mark for mark in set(marks) if mark}
    sizes = collections.Counter(meanings[mark] for mark in marks if mark)
    # A column called "set" may be about something else. Numbers may be splits, so they lead to the error below.
    if split == ALL or len(sizes) < 2 or not any(mention(mark) or mark.isdecimal() for mark in meanings):
        return None
    check_split(source, split, sorted(sizes), " Or set data.split to 'all'.")
    others = [f"the split {name!r} ({size:,} rows)" for name, size in sorted(sizes.items()) if name != split]
    return [bool(mark) and meanings[str(mark)] == split for mark in marks], others


def mention(name: str) -> Mention | None:
    words = list(WORD.finditer(name))
    found = [
        (word, SPLITS[match[1]])
        for word in words
        if (match := SPLIT_WORD.fullmatch(re.sub("[ _-]", "", word[0].lower())))
    ]
    is_word = bool(found)
    found = found or [(word, PAIRED_SPLITS[word[0].lower()]) for word in words if word[0].lower() in PAIRED_SPLITS]
    found = found or [(part, SPLITS[part[0]]) for part in ANY_SPLIT.finditer(name.lower())]
    splits = {split for _, split in found}
    if len(splits) == 2 and splits & VALIDATION:  # as in "train_val" and "val_test"
        splits = {TRAINVAL} if TRAIN in splits else {max(splits - VALIDATION or splits)}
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
    present = {found.split for found in mentions.values() if found.is_word}
    if TRAIN not in present and any("invalid" in name.lower() for name in names):
        mentions = {name: found for name, found in mentions.items() if found.split != "valid"}
    if not present & VALIDATION:  # or else a "trainval" folder holds the validation images too, and stays apart
        mentions |= {name: found._replace(split=TRAIN) for name, found in mentions.items() if found.split == TRAINVAL}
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
        classes = {folders[depth] for folders in sizes if splits[folders] not in (TRAIN, None) and len(folders) > depth}
        clear = _clear_mentions(set(names.values()) - classes - {""})  # a name that each split has is a class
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
    held_out = {name for name, found in mentions.items() if found.is_word and found.split not in (TRAIN, TRAINVAL)}
    if held_out == set(names.values()) or any("invalid" in name.lower() for name in names.values()):
        return
    share = sum(sizes[folders] for folders, name in names.items() if name in held_out) / sum(
        map(sizes.__getitem__, names)
    )
    if doubtful := held_out if share >= 0.5 else held_out - clear.keys():
        raise AmbiguousSplits(
            f"In '{source}', {min(doubtful)!r} may be held out from training, or may be a class. {REMEDY}"
        )


def _divide_names(paths: Collection[str]) -> dict[str, str]:
    """The held-out files' splits, where files are named like train_001.png and test_001.png."""
    names = {path: os.path.splitext(os.path.basename(path))[0] for path in paths}
    mentions = {
        path: found for path, name in names.items() if ANY_SPLIT.search(name.lower()) and (found := mention(name))
    }
    mentions = {path: found for path, found in mentions.items() if found.is_word}
    paired = any(found.split == TRAIN for found in mentions.values())
    plain = {(), *(_stem(name) for path, name in names.items() if mentions and path not in mentions)}
    marked = {path: found.split for path, found in mentions.items() if paired or found.stem in plain}
    held_out = {path: split for path, split in marked.items() if split != TRAIN}
    enough = len(marked) >= max(2, LEAST_SHARE_OF_FILES * len(paths)) and len(held_out) < len(paths)
    return held_out if enough else {}
