"""Writes a folder for DeepStream's nvinfer: config, labels, engine, plugin and parser sources."""

from __future__ import annotations

import shlex
from pathlib import Path

from boxforge._util.spelling import checks_keywords
from boxforge.artifact.folder import ENGINE_FILE
from boxforge.errors import InputError
from boxforge.files.writing import StrPath
from boxforge.native.cache import SOURCES
from boxforge.native.plugin import PLUGIN_FILE
from boxforge.serving.destination import Content, Destination, Export, ExportedModel, sha256
from boxforge.serving.labels import LABELS_FILE, labels_file
from boxforge.serving.nvinfer_config import config_text
from boxforge.serving.source import ServedFolder

CONFIG_FILE = "config_infer.txt"
_PARSER_SOURCES = ("CMakeLists.txt", "detections.hpp", "parser.cpp")


@checks_keywords()
def export_deepstream(
    folder: StrPath,
    output: StrPath,
    *,
    batch_size: int | None = None,
    gie_id: int = 1,
    average_std: bool = False,
    force: bool = False,
) -> Export:
    """Writes the model in `folder` to `output`, which can then be moved as a whole.

    `average_std` accepts one scale for channels whose `std` differs, which nvinfer cannot express.
    With `force`, it takes a folder that failed its checks, and replaces files that are not ours.
    """
    source, destination = ServedFolder.at(Path(folder), force), Destination.at(Path(output), force)
    place = destination.folder
    if ";" in str(place.absolute()):
        raise InputError(f"CMake cannot build the parser in {place}, as its path holds a ';'")
    parser, settings = _parser_settings(source)
    config, warnings = config_text(source, parser, batch_size, gie_id, average_std)

    files: dict[str, Content] = {}
    if source.plugin:
        files[PLUGIN_FILE] = source.plugin
    if source.engine:
        files[ENGINE_FILE] = source.engine
    else:
        destination.refuse_to_strand(ENGINE_FILE)
    files |= {f"parser/{name}": SOURCES / "deepstream" / name for name in _PARSER_SOURCES}
    files["parser/settings.cmake"] = settings.encode()
    files[LABELS_FILE], renamed = labels_file(source.classes, for_nvinfer=True)
    files[CONFIG_FILE] = config.encode()
    stale = [] if source.needs_plugin else [PLUGIN_FILE]
    destination.write(files, ExportedModel(source.original.sha256), stale)

    sources = place.absolute() / "parser"
    commands = (
        shlex.join(["cmake", "-S", str(sources), "-B", str(sources / "build")]),
        shlex.join(["cmake", "--build", str(sources / "build")]),
    )
    missing = source.missing(place / ENGINE_FILE, place / PLUGIN_FILE)
    said = (*source.warnings, *warnings, *renamed)
    return Export(place, tuple(files), tuple(missing), said, commands)


def _parser_settings(source: ServedFolder) -> tuple[str, str]:
    """The parser's name and settings.cmake.

    The name follows from the settings, so nvinfer refuses a library built for other ones.
    """
    x, y = source.box_units or (1.0, 1.0)
    settings = (
        f"set(BOXFORGE_PIXEL_X {x!r})\n"
        f"set(BOXFORGE_PIXEL_Y {y!r})\n"
        f"set(BOXFORGE_NEEDS_PLUGIN {'ON' if source.needs_plugin else 'OFF'})\n"
    )
    name = f"NvDsInferParseBoxforge_{sha256(settings.encode())[:8]}"
    return name, f"{settings}set(BOXFORGE_PARSER {name})\n"
