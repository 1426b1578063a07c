"""The `ddpm` command: picks a subcommand, parses its flags, and turns failures into exit statuses."""

import inspect
import sys
import textwrap
from collections.abc import Sequence

from absl import flags

import ddpm
from ddpm.cli.commands import COMMANDS, Command
from ddpm.cli.options import ARGUMENTS, FLAGS, image_size
from ddpm.config import Config
from ddpm.config.reading import flatten
from ddpm.errors import NumericalError, UserError, first_line, suggestion
from ddpm.io import files
from ddpm.system import tpu
from ddpm.system.runtime import own_the_process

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
        print("\n".join(f"  {name:<12} {command.summary}" for name, command in COMMANDS.items()))
        return
    name, *rest = arguments
    if name not in COMMANDS:
        raise UserError(f"Unknown command '{name}'. {suggestion(name, COMMANDS)}")
    command, values = COMMANDS[name], flags.FlagValues()  # its own, so that nothing joins absl's global flags
    values.set_gnu_getopt()  # flags may follow the input images
    for flag in command.flags.split():
        default = command.out if flag == "out" else None
        FLAGS[flag].define(flag, default, command.help.get(flag, FLAGS[flag].help), flag_values=values)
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
    given = {ARGUMENTS.get(flag, flag): values[flag].value for flag in values if values[flag].value is not None}
    if "image_size" in given:
        given["image_size"] = image_size(given["image_size"])
    try:
        if given.get("tpu"):
            tpu.prepare(given["tpu"])  # before a gs:// path makes TensorFlow load
        command.run(command.function, given, inputs)
    except UserError as error:
        raise UserError(error.spelt(lambda name: _as_flag(name, values))) from None


def _as_flag(name: str, values: flags.FlagValues) -> str | None:
    """A setting such as evaluate.num is named as a flag only if that flag was typed."""
    section, _, argument = name.rpartition(".")
    flag = next((flag for flag, own in ARGUMENTS.items() if own == argument), argument)
    return f"--{flag}" if flag in values and (values[flag].present or not section) else None


def _help(name: str, command: Command, values: flags.FlagValues) -> str:
    lines = [f"Usage: ddpm {name} [flags] {command.inputs}".rstrip(), "", command.summary, ""]
    parameters = {**inspect.signature(ddpm.load).parameters, **inspect.signature(command.function).parameters}
    for flag in (values[key] for key in values):
        default = flag.default or (parameters[flag.name].default if flag.name in parameters else None)
        text = flag.help.split(";\n")[0] + (f" Default: {default}." if type(default) in (str, int, float) else "")
        lines.append(textwrap.fill(text, 100, initial_indent=f"  --{flag.name:<18}", subsequent_indent=" " * 22))
    return "\n".join(lines)
