"""The flags that each change one key of the preprocessing, folded into that one argument."""

from typing import Annotated, Any

from typer import Option

from boxforge.cli.flags import Command, standing_for
from boxforge.cli.options import PREPROCESSING
from boxforge.errors import InputError

#: For each key of the spec: its flag, type, placeholder and help.
_FLAGS: dict[str, tuple[str, Any, str, str]] = {
    "size": ("--input-size", str, "N|WxH", "The size to check and build a dynamic model at."),
    "resize": ("--resize", str, "HOW", "centred-letterbox, top-left-letterbox or stretch."),
    "padding": ("--padding", int, "0..255", "The letterbox's grey."),
    "channel_order": ("--channel-order", str, "rgb|bgr", "The order that the model takes."),
    "scale": ("--scale", float, "N", "The input is (pixel / scale - mean) / std."),
    "mean": ("--mean", str, "N[,N,N]", "In channel order."),
    "std": ("--std", str, "N[,N,N]", "In channel order."),
    "layout": ("--layout", str, "nchw|nhwc", "Where the shape leaves it open."),
    "dtype": ("--dtype", str, "TYPE", "Require float32, float16 or uint8."),
    "inputs": ("--input", list[str], "NAME=N,N", "A constant for another input; repeatable."),
}


def with_preprocessing_flags(command: Command) -> Command:
    """Adds the flags to a command, which gets them in its parameter `preprocessing`.

    If it takes a `context`, they are folded in `context.params` too.
    """

    def folding(**arguments: Any) -> None:
        if "context" in arguments:
            arguments["context"].params = _folded(arguments["context"].params)
        command(**_folded(arguments))

    flags = {}
    for key, (flag, kind, placeholder, text) in _FLAGS.items():
        option = Option(flag, metavar=placeholder, help=text, rich_help_panel=PREPROCESSING)
        flags[key] = Annotated[kind | None, option], None
    return standing_for(command, flags, folding)


def _folded(arguments: dict[str, Any]) -> dict[str, Any]:
    others = {key: value for key, value in arguments.items() if key not in _FLAGS}
    changes = {key: arguments[key] for key in _FLAGS if arguments[key] not in (None, [], ())}
    for key in changes.keys() & {"mean", "std"}:
        changes[key] = _numbers(f"--{key}", changes[key])
    for key in changes.keys() & {"resize", "channel_order", "layout", "dtype"}:
        changes[key] = changes[key].lower()
    if "inputs" in changes:
        changes["inputs"] = _constants(changes["inputs"])
    return others | {"preprocessing": changes | {"base": arguments["preprocessing"]}}


def _constants(entries: list[str]) -> dict[str, list[float]]:
    constants = {}
    for entry in entries:
        name, _, values = entry.rpartition("=")
        if not name:
            raise InputError(f"--input takes NAME=NUMBERS, such as scale_factor=1,1, not {entry!r}")
        if name in constants:
            raise InputError(f"--input sets {name} twice")
        constants[name] = _numbers(f"--input {name}", values)
    return constants


def _numbers(flag: str, text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{flag} takes numbers with commas between, not {text!r}") from None
