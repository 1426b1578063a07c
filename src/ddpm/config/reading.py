"""From a YAML file and `key=value` overrides to a checked `Config`."""

import copy
import re
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import pydantic
import yaml

from ddpm.config.schema import Config, Section
from ddpm.errors import UserError, named, option, suggestion
from ddpm.io import files

PRESETS = Path(__file__).parents[1] / "presets"
MAX_BYTES = 2**20

SectionT = TypeVar("SectionT", bound=Section)
ConfigSource = files.PathLike | Config | dict[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]


def _is_text(annotation: Any) -> bool:
    return annotation is str or (get_origin(annotation) is not dict and any(map(_is_text, get_args(annotation))))


_TYPES = {
    f"{section}.{name}": field.annotation
    for section, value in Config()
    if isinstance(value, Section)
    for name, field in type(value).model_fields.items()
}
TEXT_SETTINGS = {key for key, annotation in _TYPES.items() if _is_text(annotation)}
LIST_SETTINGS = {key for key, annotation in _TYPES.items() if get_origin(annotation) is tuple}


class _Loader(yaml.SafeLoader):
    """PyYAML lets the last of two equal keys win, and reads `010` as 8 and `1:30` as 90."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in lines:
                problem = f"'{key.value}' is already set on line {lines[key.value]}; keep one of the two"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


def _decimal(_: _Loader, node: yaml.Node) -> int | str:
    return int(node.value) if node.value.lstrip("+-").isdigit() else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _decimal)


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """Read a YAML file, a preset by name or a nested dict, then apply `["train.steps=5"]` or `{"train.steps": 5}`."""
    if isinstance(source, Config):
        settings = source.model_dump(exclude_unset=True)
    else:
        settings = copy.deepcopy(source) if isinstance(source, dict) else _read(_find(files.normalise(source)))
    overrides = [overrides] if isinstance(overrides, str) else overrides
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    for key, value in pairs:
        *sections, name = key.split(".")
        holder = settings
        for section in sections:
            if not isinstance(holder.setdefault(section, {}), dict):
                raise UserError(_unknown(key))
            holder = holder[section]
        holder[name] = value
    return validate(Config, settings)


def validate(kind: type[SectionT], settings: Mapping[str, Any]) -> SectionT:
    """Build a config or one of its sections, reporting the first mistake."""
    try:
        return kind.model_validate(settings)
    except pydantic.ValidationError as error:
        raise UserError(_explain(error.errors()[0])) from None


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A config's settings under their dotted names."""
    flat: dict[str, Any] = {}
    for section, value in settings.items():
        flat |= (
            {f"{section}.{name}": item for name, item in value.items()} if isinstance(value, dict) else {section: value}
        )
    return flat


def _find(source: str) -> str:
    presets = {path.stem: str(path) for path in sorted(PRESETS.glob("*.yaml"))}
    if files.status(source).kind in ("file", "special"):
        return source
    if source in presets:
        return presets[source]
    raise UserError(f"No config file '{source}'. Give a YAML file or a preset's name: {', '.join(presets)}.")


def _read(path: str) -> dict[str, Any]:
    with files.opened(path) as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over 1 MB, the limit for a config. Is it the right file?")
    settings = _parse(content, path)
    if not isinstance(settings, dict):
        raise UserError(f"{path} holds no settings. Write lines of `key: value`, as in the presets.")
    # A section whose lines are all commented out reads as null.
    return {key: {} if value is None and key != "seed" else value for key, value in settings.items()}


def _parse(text: bytes | str, origin: str, key: str = "") -> Any:
    """`key` is the setting that the text is the value of, if it isn't a whole file."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        return root and loader.construct_document(_keeping_text(root, key))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = " Use spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if "\\xa0" in ascii(text):
            remedy = " It holds a no-break space, as text pasted from a web page may; retype it."
        raise UserError(f"{origin}{line} is not valid YAML: {error.problem}.{remedy}") from None
    except yaml.YAMLError:
        raise UserError(f"{origin} is not UTF-8 text. Save it as UTF-8, if it is a YAML file.") from None


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"{option.overrides} takes key=value, as in train.steps=1000, not '{text}'.")
    key, value = key.strip(), value.strip()
    if key in TEXT_SETTINGS and key not in LIST_SETTINGS and value not in ("", "null", "~") and value[0] not in "'\"":
        return key, value
    return key, _parse(value, f"{option.overrides} {text}", key)


def _keeping_text(node: yaml.Node, key: str) -> yaml.Node:
    """Keep text settings as they were typed. YAML would read `2024.10`, `007` and `no` as other things."""
    if isinstance(node, yaml.MappingNode) and "." not in key:
        for name, value in node.value:
            _keeping_text(value, key if name.value == "<<" else f"{key}.{name.value}".removeprefix("."))
    elif key in TEXT_SETTINGS:
        for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if isinstance(item, yaml.ScalarNode) and not (item is node and item.tag.endswith(":null")):
                item.tag = "tag:yaml.org,2002:str"
                end: Any = item.end_mark
                if not item.style and re.match(r" +#[^\s#]", str(end.buffer)[end.pointer :]):
                    problem = (
                        f"the # after '{item.value}' starts a comment. Quote the value, or put a space after the #"
                    )
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=end)
    return node


def _unknown(key: str) -> str:
    names = list(flatten(Config().model_dump()))
    if key in names:
        section, name = key.split(".")
        return f"Write '{key}' in a file as '{name}:' indented under '{section}:'."
    misplaced = [name for name in names if name.split(".")[-1] == key.split(".")[-1]]
    if misplaced:
        return f"Unknown setting '{key}'. Did you mean {' or '.join(map(repr, misplaced))}?"
    section, dot, name = key.partition(".")
    siblings = [known.partition(".")[2] for known in names if dot and known.startswith(f"{section}.")]
    hint = suggestion(name, siblings, f"{section}.") if siblings else suggestion(section, Config.model_fields)
    return f"Unknown setting '{key}'. {hint}"


def _explain(error: Mapping[str, Any]) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    key, value, kind = named(key) if "." in key else key, error["input"], error["type"]
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if kind in ("extra_forbidden", "invalid_key"):
        return _unknown(".".join(map(str, error["loc"])))
    if kind == "value_error" and isinstance(value, dict):
        return f"{problem}."
    if kind == "model_type":
        problem = "should be a section of indented `key: value` lines"
    elif kind == "tuple_type":
        problem = "should be a list, as in [1, 2]"
    elif kind == "missing":
        problem = "should be a list of two"
    shown = repr(value)[:80] if not isinstance(value, list | dict) else f"a {type(value).__name__}"
    if kind == "literal_error" and isinstance(value, str) and "'" in error["ctx"]["expected"]:
        return f"{key} can't be {shown}. {suggestion(value.lower(), error['ctx']['expected'].split(chr(39))[1::2])}"
    sentence = f"{key} can't be {'empty' if value is None else shown}: it {problem[0].lower()}{problem[1:]}"
    return sentence if sentence.endswith((".", "?")) else f"{sentence}."
