"""What can be said of INT8's budget, beyond what judging it on images found."""

from __future__ import annotations

import logging

from boxforge.calib.budget.search import Search
from boxforge.calib.int8.cache import Calibration
from boxforge.calib.options import Options
from boxforge.calib.plan import Plan

NO_DETECTOR = "no budget applies, as the model gives no detections: only `verify` judges it"


def doubts(options: Options, calibration: Calibration, chosen: Search) -> list[str]:
    """For a budget with no images to judge it on. Only the run that made the cache can vouch."""
    if chosen.max_drop != options.budget:
        doubt = (
            f"the budget cannot be judged: {options.cache_file} was made with none, so the model "
            "may have lost its detections. Give its images with --calib-images, others with "
            "--val-images, or --max-drop off"
        )
        # A program that never set a budget has had no reason to look at the result.
        logging.getLogger(__name__).warning("%s", doubt)
        return [doubt]
    if calibration.detections == 0:
        return ["the budget cannot be judged: the calibration's images gave no detections"]
    return [f"when the calibration was made, {failure}" for failure in calibration.failures]


def warnings_about_budget(options: Options, chosen: Search, plan: Plan) -> list[str]:
    if options.budget is None:
        return ["the budget is off, so INT8 may have cost any share of the detections"]
    judged = plan.budget
    is_over = bool(judged and (judged.drop > judged.max_drop or not judged.recall.holds()))
    if is_over and chosen.max_drop != options.budget:
        return [
            "no layer was returned to FP16, as the calibration holds no search under a budget: "
            "give its images with --calib-images, or calibrate again"
        ]
    is_default = options.max_drop is None and options.cached_budget is None
    if is_default and (is_over or not plan.int8_share):
        return [f"the budget of {options.budget:g} is the default: --max-drop sets another"]
    return []
