"""The options that boxforge adds to `polygraphy run`. This imports nothing that Polygraphy has not.

Polygraphy reads each group's title from the first line of its docstring.
"""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

from polygraphy.logger import G_LOGGER
from polygraphy.tools import args as groups
from polygraphy.tools.args.base import BaseArgs, BaseRunnerArgs
from polygraphy.tools.script import Script, make_invocable

from boxforge.polygraphy import COMPARE_SCRIPT

_PACKAGE, _PRECISIONS = "boxforge.polygraphy", ("fp32", "fp16", "int8")


def argument_groups() -> list[BaseArgs]:
    """The entry point in `polygraphy.run.plugins`."""
    return [RunnerArgs(), ImageArgs(), CompareArgs()]


class RunnerArgs(BaseRunnerArgs):
    """boxforge Inference: running a converted model on the CPU."""

    def get_name_opt_impl(self) -> tuple[str, str]:
        return "boxforge", "boxforge"

    def get_extra_help_text_impl(self) -> str:
        return "Its ops run in the native CPU library, and FP16 and INT8 are simulated."

    def add_to_script_impl(self, script: Script) -> None:
        model = self.arg_groups[groups.OnnxLoadArgs].add_to_script(script)
        script.add_import(imports=["BoxforgeRunner"], frm=_PACKAGE)
        script.add_runner(make_invocable("BoxforgeRunner", model))


class ImageArgs(BaseArgs):
    """boxforge Images: feeding real images to any runner."""

    def add_parser_args_impl(self) -> None:
        self.group.add_argument(
            "--boxforge-images",
            metavar="PATH",
            help="Images or tensor files to feed, with the preprocessing that the model records",
        )
        self.group.add_argument(
            "--boxforge-preprocessing",
            metavar="SPEC",
            help="A preset or a TOML file to use in place of that preprocessing",
        )

    def parse_impl(self, args: Namespace) -> None:
        self._images, self._preprocessing = args.boxforge_images, args.boxforge_preprocessing
        if self._images is None:
            if self._preprocessing is not None:
                G_LOGGER.critical("--boxforge-preprocessing needs --boxforge-images")
            return
        loader = self.arg_groups[groups.DataLoaderArgs]
        if not loader.is_using_random_data():
            G_LOGGER.critical(
                "--boxforge-images cannot be used with --load-inputs or --data-loader-script"
            )
        # A plugin can only add runners, so this stands in for Polygraphy's own group.
        loader.add_to_script = self.add_to_script

    def add_to_script_impl(self, script: Script, *_: Any) -> Any:
        model = self.arg_groups[groups.ModelArgs].path
        script.add_import(imports=["ImageLoader"], frm=_PACKAGE)
        return script.set_data_loader(
            make_invocable("ImageLoader", model, self._images, preprocessing=self._preprocessing)
        )


class CompareArgs(BaseArgs):
    """boxforge Comparison: comparing detections as sets."""

    def add_parser_args_impl(self) -> None:
        self.group.add_argument(
            "--boxforge-compare",
            action="store_true",
            help="Compare num_dets and det_* as sets of detections, under the model's NMS rules",
        )
        self.group.add_argument(
            "--boxforge-tolerance",
            metavar="SETTING",
            action="append",
            help="fp32, fp16 or int8 in place of the model's precision, or one such as score=0.01",
        )

    def parse_impl(self, args: Namespace) -> None:
        self._model = self.arg_groups[groups.ModelArgs].path
        self._precision, self._tolerance = None, args.boxforge_tolerance
        comparison = self.arg_groups[groups.ComparatorCompareArgs]
        script, name = comparison.compare_func_script, comparison.compare_func_name
        is_asked = args.boxforge_compare or self._tolerance
        if script and Path(script).resolve() == COMPARE_SCRIPT.resolve():
            if name not in ("compare_outputs", *_PRECISIONS) or not (self._model or is_asked):
                return
            self._precision = name if name in _PRECISIONS else None
        elif not is_asked:
            return
        elif script or comparison.compare_funcs != ["simple"]:
            G_LOGGER.critical("boxforge's comparison cannot be used with another one")
        # As with the images, this stands in for the group of the default comparison.
        comparison.compare_func_script, comparison.compare_funcs = None, ["simple"]
        self.arg_groups[groups.CompareFuncSimpleArgs].add_to_script = self.add_to_script

    def add_to_script_impl(self, script: Script) -> Any:
        script.add_import(imports=["CompareDetections"], frm=_PACKAGE)
        made = make_invocable(
            "CompareDetections",
            model=self._model,
            precision=self._precision,
            tolerance=self._tolerance,
        )
        return script.add_var(made, "compare_detections", category="Comparison Functions")
