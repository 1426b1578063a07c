"""The `ddpm` command: picks a subcommand, parses its flags, and turns failures into exit statuses."""

import re
import sys
import textwrap
from collections.abc import Sequence

from absl import flags

from ddpm.cli import editing, evaluating, exporting, sampling, training
from ddpm.cli.options import Command, Options
from ddpm.config import Config
from ddpm.config.reading import flatten
from ddpm.errors import NumericalError, UserError, first_line, suggestion
from ddpm.io import files
from ddpm.system import tpu
from ddpm.system.runtime import own_the_process

COMMANDS: dict[str, Command] = {
    "train": training.Train(),
    "sample": sampling.Sample(),
    "evaluate": evaluating.Evaluate(),
    "prepare": training.Prepare(),
    "calibrate": sampling.Calibrate(),
    "vary": editing.Vary(),
    "inpaint": editing.Inpaint(),
    "interpolate": editing.Interpolate(),
    "export": exporting.Export(),
}
SETTINGS = list(flatten(Config().model_dump()))
HELP_FLAGS = {"-h", "--help", "-help"}


def main() -> None:
    own_the_process()
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    try:
        _dispatch(arguments)
    except UserError as error:
        return _fail(str(error), 2)
    except NumericalError as error:
        return _fail(str(error), 1)
    except KeyboardInterrupt as error:
        return _fail(str(error) or "Stopped.", 1)
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        return _fail(f"{error.strerror}: '{error.filename}'. Check the path and its permissions.", 2)
    except OSError as error:
        remote = files.is_remote(str(error.filename))
        remedy = "Check the network and your credentials, then" if remote else "Fix that and"
        return _fail(f"{error}. {remedy} run the same command again.", 1)
    except Exception as error:
        if not isinstance(error, MemoryError) and type(error).__name__ != "ResourceExhaustedError":
            raise
        size = "train.microbatch_size" if arguments[0] == "train" else "--batch_size"
        return _fail(f"{first_line(error)}. If the disk is full, free some. If memory is, lower {size}.", 1)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"ddpm: {message}", file=sys.stderr)
    return status


def _dispatch(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0] in {*HELP_FLAGS, "help"}:
        print("Usage: ddpm COMMAND [flags]. `ddpm COMMAND --help` lists a command's flags.\n")
        print("\n".join(f"  {name:<12} {command.__doc__}" for name, command in COMMANDS.items()))
        return
    name, *rest = arguments
    if name not in COMMANDS:
        raise UserError(f"Unknown command '{name}'. {suggestion(name, COMMANDS)}")
    command, values = COMMANDS[name], Options()
    values.set_gnu_getopt()  # flags may follow the input images
    command.define(values)
    if HELP_FLAGS.intersection(rest):
        print(_help(name, command, values))
        return
    try:
        inputs = values([name, *rest])[1:]
    except flags.UnrecognizedFlagError as error:
        hint = suggestion(error.flagname, values).replace("mean '", "mean '--")
        if "set" in values and (keys := [key for key in SETTINGS if key.endswith(f".{error.flagname}")]):
            hint = f"Did you mean --set {keys[0]}=...?"
        elif command.inputs and error.flagname.startswith(("image", "input")):
            hint = f"The images follow no flag: ddpm {name} [flags] {command.inputs}"
        raise UserError(f"Unknown flag --{error.flagname}. {hint}") from None
    except flags.Error as error:
        raise UserError(f"{first_line(error)}. See `ddpm {name} --help`.") from None
    if inputs and not command.inputs:
        hint = "Quote a path that has spaces, and repeat --set for each key."
        if lacking := [flag for flag in command.required if not values[flag].value]:
            hint = f"Did you mean it as --{lacking[0]}?"
        raise UserError(f"'{inputs[0]}' follows no flag. {hint}")
    if command.inputs and not inputs:
        raise UserError(f"`ddpm {name}` needs its input: ddpm {name} [flags] {command.inputs}")
    for flag in command.required:
        if not values[flag].value:
            raise UserError(f"`ddpm {name}` needs --{flag}. {values[flag].help}")
    if "tpu" in values and values.tpu:
        tpu.prepare(values.tpu)  # before a gs:// path makes TensorFlow load
    try:
        command.run(values, inputs)
    except UserError as error:
        raise UserError(_in_flags(str(error), values)) from None


def _in_flags(message: str, values: Options) -> str:
    """A flag's value is checked as the setting or the Python argument that it becomes, but should be named as typed."""
    named = re.match(r"(sample\.|evaluate\.|data\.|model\.)?(\w+)(?= can't | must | \()", message)
    typed = named and named[2] in values and values[named[2]].present
    return f"--{message.removeprefix(named[1] or '')}" if named and typed else message


def _help(name: str, command: Command, values: Options) -> str:
    lines = [f"Usage: ddpm {name} [flags] {command.inputs}".rstrip(), "", str(command.__doc__), ""]
    for flag in (values[key] for key in values):
        text = flag.help.split(";\n")[0] + ("" if flag.default in (None, [], False) else f" Default: {flag.default}.")
        lines.append(textwrap.fill(text, 100, initial_indent=f"  --{flag.name:<18}", subsequent_indent=" " * 22))
    return "\n".join(lines)
