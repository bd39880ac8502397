"""Evaluate models in closed loop, by driving them. A low validation loss does not show that a model can drive.

python evaluate.py model.h5 --replay DATA --report report.html     # on a real recording
python evaluate.py model.h5 --replay TUB                           # of any camera that can be calibrated
python evaluate.py model.h5 --track mountain                       # in the built-in simulator
python evaluate.py model.h5 --suite circuits                       # on circuits that are never used for training
python evaluate.py model.h5 --suite robustness --replay DATA       # in fog, rain and glare, and under attack
python evaluate.py submissions/ --replay DATA --csv marks.csv      # every model in a directory
python evaluate.py model.onnx policy.py:MyPolicy --suite circuits  # an exported model, and a policy in Python
python evaluate.py model.h5 --open-loop DATA --predictions p.csv   # no driving: the error against logged steering
"""

if __name__ == "__main__":  # before the slow imports, so that Ctrl-C during them gives no traceback
    from steerclone.cli.process import prepare_startup

    prepare_startup()

import argparse
import logging
import sys
from collections.abc import Sequence

from steerclone.cli import evaluate_outputs
from steerclone.cli.console import run_command
from steerclone.cli.evaluate_options import FLAGS, has_row_outputs, list_output_paths, parse_arguments, validate_outputs
from steerclone.cli.process import INTERRUPTED_STATUS
from steerclone.evaluation.benchmark import ReplayImpossibleError
from steerclone.evaluation.evaluate import evaluate_paths, evaluate_paths_open_loop
from steerclone.evaluation.open_loop_results import OpenLoopEvalResult
from steerclone.evaluation.options import EvalOptions
from steerclone.evaluation.results import EvalResult
from steerclone.utils.text import format_count

logger = logging.getLogger(__name__)

INTERRUPTED_MESSAGE = "not scored, because of Ctrl-C"


def report_errors(args: argparse.Namespace, results: Sequence[EvalResult | OpenLoopEvalResult]) -> int:
    """Log each error, mark the models that Ctrl-C left unscored, and return the exit status."""
    for result in results:
        if result.error:
            logger.error(result.error)
    interrupted = [result for result in results if not (result.metrics or result.error)]
    if not interrupted:
        return 0 if any(result.metrics for result in results) else 1
    logger.info(f"Interrupted, with {format_count(len(interrupted), 'model')} not scored.")
    evaluate_outputs.redirect_partial_outputs(args)
    for result in interrupted:
        result.error = INTERRUPTED_MESSAGE
    return INTERRUPTED_STATUS


def run_open_loop(args: argparse.Namespace, options: EvalOptions, fallback_reason: str | None = None) -> int:
    """Predict the steering of each recorded frame, write the outputs, and return the exit status."""
    results = evaluate_paths_open_loop(args.models, options, list_output_paths(args), fallback_reason)
    exit_status = report_errors(args, results)
    evaluate_outputs.write_row_outputs(args, results)
    evaluate_outputs.write_open_loop_outputs(args, results)
    return exit_status


def fall_back_to_open_loop(args: argparse.Namespace, options: EvalOptions, reason: str) -> int:
    logger.warning(f"{options.replay} cannot be replayed: {reason}. Evaluating in open loop instead.")
    unused_flags = [FLAGS[name] for name in options.list_driving_options() if name != "replay"]
    if unused_flags:
        logger.warning(f"not used in open loop: {', '.join(unused_flags)}.")
    return run_open_loop(args, options, reason)


def run_closed_loop(args: argparse.Namespace, options: EvalOptions) -> int:
    """Drive each model, write the outputs, and return the exit status."""
    try:
        results = evaluate_paths(args.models, options, list_output_paths(args))
    except ReplayImpossibleError as error:
        if options.suite:  # the robustness suite has no open-loop form
            raise
        return fall_back_to_open_loop(args, options, error.reason)
    exit_status = report_errors(args, results)
    evaluate_outputs.write_closed_loop_outputs(args, results)

    if has_row_outputs(args) and exit_status == 0:  # these outputs need a second pass, on the frames as recorded
        open_loop_results = evaluate_paths_open_loop(args.models, options, list_output_paths(args))
        exit_status = report_errors(args, open_loop_results)
        evaluate_outputs.write_row_outputs(args, open_loop_results)
    return exit_status


def main() -> None:
    args, options = parse_arguments()
    validate_outputs(args)
    exit_status = run_open_loop(args, options) if options.open_loop else run_closed_loop(args, options)
    if exit_status:
        sys.exit(exit_status)


if __name__ == "__main__":
    run_command(main)
