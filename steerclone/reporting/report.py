"""The HTML report on one or more evaluated policies."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from steerclone.evaluation.findings import list_findings
from steerclone.evaluation.results import EvalResult, rank_results
from steerclone.evaluation.robustness import RobustnessMetrics, make_robustness_tables
from steerclone.reporting import definitions, plots
from steerclone.reporting.clips import extract_stills
from steerclone.reporting.conclusion import list_conclusions
from steerclone.reporting.html import create_template_environment
from steerclone.reporting.measures import make_cell, select_measures
from steerclone.reporting.redaction import redact_paths
from steerclone.utils import files
from steerclone.utils.errors import UserError
from steerclone.utils.version import __version__

logger = logging.getLogger(__name__)

MAX_EPISODES = 12  # shown in a report, divided among its policies
_SETTING_FORMATS = {
    "speed_mph": "speed {:g} mph",
    "relative_speed": "speed {}",
    "delay_ms": "delay {:g} ms",
    "horizon_rows": "horizon raised {:g} rows",
    "recording": "recording {}",
    "suite": "suite {}",
    "routes": "routes {}",
    "track": "track {}",
    "reverse": "reversed",
    "weather": "weather {}",
    "traffic": "traffic {}",
    "laps": "laps {:g}",
    "seed": "seed {}",
}


def write_report(
    path: str | os.PathLike[str],
    results: EvalResult | Sequence[EvalResult],
    title: str | None = None,
    *,
    appendix: Markup | None = None,
) -> None:
    """Write a self-contained HTML report, which opens with its conclusion. It shows no absolute path.

    Args:
        path: The file to write.
        results: One result, or several to compare. Maps, clips and saliency are shown for those that were evaluated
            with `with_diagnostics=True`.
        title: The default is the title of the benchmark.
        appendix: HTML for the last section of the page. A plain `str` is escaped.

    Raises:
        UserError: `results` is empty.
    """
    results = _assign_display_names(redact_paths([results] if isinstance(results, EvalResult) else results))
    if not results:
        raise UserError("results is empty, so there is nothing to report.")
    evaluated = [result for result in results if result.metrics] or results
    shared_settings = _get_shared_settings(evaluated)
    geometries = dict.fromkeys(result.metrics.geometry for result in results if result.metrics)
    environment = create_template_environment()
    environment.globals |= {
        "plots": plots,
        "definitions": definitions,
        "extract_stills": extract_stills,
        "make_cell": make_cell,
        "measures": select_measures(results),
    }

    def render_section(result: EvalResult) -> str:
        own_settings = {name: value for name, value in _get_settings(result).items() if name not in shared_settings}
        return _render_section(
            environment,
            result,
            own_settings,
            max(MAX_EPISODES // len(evaluated), 1),
            "h3" if len(results) > 1 else "h2",
        )

    text = environment.get_template("report.html").render(
        title=title or "; ".join(dict.fromkeys(result.title for result in results)),
        results=rank_results(results),
        conclusions=list_conclusions(results),
        settings=_format_settings(shared_settings),
        geometries=[geometry for geometry in geometries if not geometry.is_unity],
        render_section=render_section,
        appendix=appendix,
        version=__version__,
    )
    files.write_text(Path(path), text)


def _assign_display_names(results: Sequence[EvalResult]) -> list[EvalResult]:
    """Number equal names in order, and escape unprintable characters, which could reorder a sentence's text."""
    names = [name if name.isprintable() else ascii(name) for name in (str(result.model) for result in results)]
    total_counts = Counter(names)
    counts: Counter[str] = Counter()
    renamed = []
    for result, name in zip(results, names, strict=True):
        counts[name] += 1
        renamed.append(replace(result, model=Path(f"{name} ({counts[name]})" if total_counts[name] > 1 else name)))
    return renamed


def _render_section(
    environment: jinja2.Environment,
    result: EvalResult,
    settings: Mapping[str, Any],
    max_episodes: int,
    heading_tag: str,
) -> str:
    open_loop = result.diagnostics[0][1].open_loop if result.diagnostics else None
    metrics = result.metrics

    def render_with(metadata: Mapping[str, Any]) -> str:
        return environment.get_template("report_model.html").render(
            result=result,
            metadata=metadata,
            heading_tag=heading_tag,
            settings=_format_settings(settings),
            findings=list_findings(metrics, open_loop, metadata),
            robustness_tables=make_robustness_tables(metrics) if isinstance(metrics, RobustnessMetrics) else [],
            max_episodes=max_episodes,
        )

    try:
        return render_with(result.summary.metadata if result.summary else {})
    except Exception as error:  # a model file's metadata is untrusted, and must not prevent the report
        section = render_with({})
        logger.warning(f"The report omits the training details of {result.model}: {error!r:.200}")
        return section


def _get_settings(result: EvalResult) -> dict[str, Any]:
    if result.speed_mph and result.metrics and result.metrics.geometry.camera.is_height_assumed:
        return {"relative_speed": result.metrics.geometry.format_speed(result.speed_mph), **result.settings}
    return {"speed_mph": result.speed_mph, **result.settings}


def _get_shared_settings(results: Sequence[EvalResult]) -> dict[str, Any]:
    first, *others = map(_get_settings, results)
    return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}


def _format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(
        template.format(settings[name])
        for name, template in _SETTING_FORMATS.items()
        if settings.get(name) is not None and settings[name] is not False
    )
