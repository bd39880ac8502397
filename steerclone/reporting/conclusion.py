"""The conclusion that opens a report: which model is best, and how strong the evidence is."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from steerclone.evaluation.aggregate import AggregateMetrics, describe_failure
from steerclone.evaluation.comparison import (
    RANKING_FIELDS,
    compute_difference,
    count_conditions,
    count_routes,
    find_deciding_field,
    group_by_benchmark,
)
from steerclone.evaluation.intervals import MIN_SEPARATING_PAIR_COUNT
from steerclone.evaluation.results import EvalResult, Metrics, list_episodes, rank_results
from steerclone.evaluation.sources import Baseline
from steerclone.reporting.definitions import INTERVAL_TERM, PAIRED_TERM, SEPARATED_TERM, Term
from steerclone.reporting.measures import MEASURES, Cell, Measure, select_measures
from steerclone.utils.text import format_count

MAX_LISTED_NAMES = 3  # in one sentence


@dataclass(frozen=True)
class DifferenceRow:
    """The leader minus one other model."""

    name: str
    verdict: Cell
    cells: list[Cell]  #: for each of the conclusion's `difference_measures`


@dataclass(frozen=True)
class Conclusion:
    """All strings are plain text."""

    headline: str
    sentences: list[str]
    caveats: list[str] = field(default_factory=list)
    measures: list[Measure] = field(default_factory=list)  #: those that the sentences name
    terms: list[Term] = field(default_factory=list)  #: the statistical terms that they use
    benchmark_title: str = ""
    leader_name: str = ""
    difference_measures: list[Measure] = field(default_factory=list)
    difference_rows: list[DifferenceRow] = field(default_factory=list)  #: empty unless several routes were driven


@dataclass(frozen=True)
class _Entry:
    name: str
    metrics: Metrics
    geometry_warning: str | None


@dataclass(frozen=True)
class _Rival:
    entry: _Entry
    measure: Measure | None  #: that ranks the leader above it, or None for a tie
    is_separated: bool


def list_conclusions(results: Sequence[EvalResult]) -> list[Conclusion]:
    """Return a conclusion for each set of results that drove the same episodes, or one that says that none drove."""
    groups = group_by_benchmark(rank_results(results))
    if not groups:
        return [_conclude_without_metrics(results)]
    return [_conclude_comparison(group) if len(group) > 1 else _conclude_single(group[0]) for group in groups]


def _conclude_without_metrics(results: Sequence[EvalResult]) -> Conclusion:
    if len(results) > 1:
        return Conclusion(f"None of the {len(results)} models could be scored.", [])
    (result,) = results
    if result.error:
        return Conclusion(f"{result.model} could not be scored.", [result.error])
    return Conclusion(
        f"{result.model} was not driven, so this report cannot say whether it drives.",
        ["A low error on recorded frames does not show that, because there a model's errors do not accumulate."],
    )


def _conclude_single(result: EvalResult) -> Conclusion:
    entry = _make_entry(result)
    metrics = entry.metrics
    names = ["success_rate", "autonomy"] if len(result.episodes) > 1 else ["autonomy"]
    if MEASURES["driving_score"] in select_measures([result]):
        names.append("driving_score")
    sentences = [_describe_estimate(metrics, MEASURES[name]) for name in names]
    sentences += _list_warnings(entry)
    caveats = ["No other model was scored on this test, so it is not ranked.", *_list_sample_caveats(metrics)]
    return Conclusion(
        f"{entry.name} {_describe_outcome(metrics)}.",
        sentences,
        caveats,
        _select_named_measures([*names, "interventions"]),
        [INTERVAL_TERM],
        result.title,
    )


def _conclude_comparison(results: Sequence[EvalResult]) -> Conclusion:
    """`results` are ranked, and drove the same episodes."""
    caveats = []
    if any(map(_is_expert, results)):
        caveats.append("The expert is only a reference: it reads the road's true geometry, and not the camera.")
    contestants = [result for result in results if not _is_expert(result)]
    headline_prefix = ""
    if 1 < len(contestants) < len(results):
        results = contestants
        headline_prefix = "Without the expert: "

    leader, *others = map(_make_entry, results)
    rivals = [_compare_with_leader(leader, other) for other in others]
    route_count = count_routes(leader.metrics)
    is_paired = route_count > 1
    # The first rival that the leader is not separated from shows why the test is inconclusive.
    closest = next((rival for rival in rivals if not rival.is_separated), rivals[0])
    sentences = [f"{leader.name} {_describe_outcome(leader.metrics)}.", _describe_margin(leader, closest)]
    applicable = select_measures(results)
    difference_measures = [measure for measure in applicable if measure.difference_template and is_paired]
    named_fields = {"interventions"}
    if closest.measure:
        named_fields.add(closest.measure.field_name)
    if not closest.is_separated:
        separating_measures = [
            measure
            for measure in difference_measures
            if compute_difference(leader.metrics, closest.entry.metrics, measure.field_name).is_separated
        ]
        named_fields.update(measure.field_name for measure in separating_measures)
        sentences += [
            f"The interval does exclude zero for {_describe_values(measure, leader, closest.entry)}."
            for measure in separating_measures
        ]
    if len(rivals) > 1:
        separated_count = sum(rival.is_separated for rival in rivals)
        sentences.append(f"{leader.name} is separated from {separated_count} of the {len(rivals)} other models.")
    if is_paired and route_count < MIN_SEPARATING_PAIR_COUNT:
        sentences.append(f"With only {route_count} routes, no difference is large enough to separate two models.")
    sentences += _list_warnings(leader)

    if len(list_episodes(leader.metrics)) > 1:
        named_fields.add("success_rate")
    top_scorer = max([leader, *others], key=lambda entry: entry.metrics.driving_score)
    score = MEASURES["driving_score"]
    if score in applicable and score.format_value(top_scorer.metrics) != score.format_value(leader.metrics):
        named_fields.add(score.field_name)
        sentences.append(
            f"The driving score, which the ranking does not use, is highest for {top_scorer.name}: "
            f"{score.format_value(top_scorer.metrics)} against {score.format_value(leader.metrics)}."
        )

    caveats += _list_sample_caveats(leader.metrics)
    caveats += _list_ranking_caveats(results)
    return Conclusion(
        headline_prefix + _write_headline(leader, rivals),
        sentences,
        caveats,
        _select_named_measures(named_fields),
        [INTERVAL_TERM, PAIRED_TERM, SEPARATED_TERM] if is_paired else [INTERVAL_TERM, SEPARATED_TERM],
        results[0].title,
        leader.name,
        difference_measures,
        [_make_difference_row(leader, rival, difference_measures) for rival in rivals if is_paired],
    )


def _is_expert(result: EvalResult) -> bool:
    return str(result.model) == Baseline.EXPERT.value and result.summary is None


def _make_entry(result: EvalResult) -> _Entry:
    assert result.metrics
    return _Entry(str(result.model), result.metrics, result.geometry_warning)


def _select_named_measures(field_names: Collection[str]) -> list[Measure]:
    return [measure for name, measure in MEASURES.items() if name in field_names]


def _compare_with_leader(leader: _Entry, other: _Entry) -> _Rival:
    name = find_deciding_field(leader.metrics, other.metrics)
    if name is None:
        return _Rival(other, None, is_separated=False)
    return _Rival(other, MEASURES[name], compute_difference(leader.metrics, other.metrics, name).is_separated)


def _write_headline(leader: _Entry, rivals: Sequence[_Rival]) -> str:
    tied_names = [rival.entry.name for rival in rivals if rival.measure is None]
    if tied_names:
        return f"No model is best: {_join_names([leader.name, *tied_names], 'and')} are tied for first."
    close_names = [rival.entry.name for rival in rivals if not rival.is_separated]
    if close_names:
        return f"{leader.name} ranks first, but the intervals do not separate it from {_join_names(close_names, 'or')}."
    scope = " on this one route" if count_routes(leader.metrics) == 1 else ""
    others = rivals[0].entry.name if len(rivals) == 1 else "every other model"
    return f"{leader.name} is best{scope}, and the intervals separate it from {others}."


def _join_names(names: Sequence[str], conjunction: str) -> str:
    if len(names) > MAX_LISTED_NAMES:
        shown_count = MAX_LISTED_NAMES - 1
        names = [*names[:shown_count], f"{len(names) - shown_count} other models"]
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}" if len(names) > 1 else names[0]


def _describe_outcome(metrics: Metrics) -> str:
    """Return a predicate, whose subject is the model."""
    episodes = list_episodes(metrics)
    interventions = format_count(metrics.interventions, "intervention") if metrics.interventions else "no intervention"
    route_length = metrics.geometry.format_route_length(metrics.km)
    if len(episodes) > 1:
        success_count = sum(episode.success for episode in episodes)
        return f"succeeded in {success_count} of {len(episodes)} episodes, with {interventions} in {route_length}"
    (episode,) = episodes
    outcome = f"drove {route_length} with {interventions}"
    if episode.collisions:
        outcome += f" and {format_count(episode.collisions, 'collision')}"
    if episode.termination_reason != "finished":
        outcome += f", but failed: {describe_failure(episode)}"
    return outcome


def _describe_estimate(metrics: Metrics, measure: Measure) -> str:
    text = f"{measure.label} is {measure.format_value(metrics)}"
    low, high = metrics.intervals.get(measure.field_name, (0, 0))
    if low < high:  # an interval with no width would claim a certainty that the test does not give
        text += f" (95% interval: {measure.format_interval(metrics)})"
    return f"{text}."


def _describe_values(measure: Measure, first: _Entry, second: _Entry) -> str:
    first_text = measure.format_value(first.metrics)
    second_text = measure.format_value(second.metrics)
    if first_text == second_text:
        return f"{measure.label.lower()}, although both round to {first_text}"
    return f"{measure.label.lower()}, {first_text} against {second_text}"


def _describe_margin(leader: _Entry, rival: _Rival) -> str:
    measure = rival.measure
    other = rival.entry
    if measure is None:
        return f"{other.name} has the same value of every measure in the ranking."
    text = f"It leads {other.name} in {_describe_values(measure, leader, other)}"
    if measure.field_name == RANKING_FIELDS[-1]:
        text += ", which only breaks a tie in the other measures"
    difference = compute_difference(leader.metrics, other.metrics, measure.field_name)
    if difference.interval is None:
        return (
            f"{text}. Their 95% intervals, {measure.format_interval(leader.metrics)} and "
            f"{measure.format_interval(other.metrics)}, {'do not overlap' if rival.is_separated else 'overlap'}."
        )
    value, low, high = map(measure.difference_template.format, (difference.value, *difference.interval))
    return (
        f"{text}. On the same episodes the paired difference is {value}, and its 95% interval, {low} to {high}, "
        f"{'excludes' if rival.is_separated else 'includes'} zero."
    )


def _list_warnings(entry: _Entry) -> Iterator[str]:
    """Yield what a good score or a first rank would otherwise conceal."""
    if entry.geometry_warning:
        yield f"{entry.name} {entry.geometry_warning}"
    if all(episode.steers_constantly for episode in list_episodes(entry.metrics)):
        yield f"The steering of {entry.name} is constant, so its score says nothing about following a road."
    if isinstance(entry.metrics, AggregateMetrics):
        if entry.metrics.red_lights:
            yield f"{entry.name} ran {format_count(entry.metrics.red_lights, 'red light')}."
    elif entry.metrics.line_offset_m and entry.metrics.on_recorded_line:
        distance = entry.metrics.geometry.format_distance(abs(entry.metrics.line_offset_m), ".1f")
        yield (
            f"{entry.name} is scored relative to a line {distance} beside the recorded "
            f"path; on that path it has {format_count(entry.metrics.on_recorded_line.interventions, 'intervention')}."
        )


def _list_sample_caveats(metrics: Metrics) -> list[str]:
    condition_count = count_conditions(metrics)
    route_count = count_routes(metrics)
    if route_count == 1:
        sample = "a single episode" if condition_count == 1 else f"a single route under {condition_count} conditions"
        return [f"This is {sample}: another road may give another result. A suite of many routes is stronger evidence."]
    if condition_count > 1:
        return [f"The episodes are {route_count} routes under {condition_count} conditions, so are not independent."]
    return []


def _list_ranking_caveats(results: Sequence[EvalResult]) -> Iterator[str]:
    if len({(result.speed_mph, *map(result.settings.get, ("delay_ms", "horizon_rows"))) for result in results}) > 1:
        yield "The models differ in their speed, delay or horizon setting, which affects the scores."
    if len(results) > 2:
        yield f"The intervals are not corrected for making {len(results) - 1} comparisons."
    applicable = select_measures(results)
    labels = [MEASURES[name].label.lower() for name in RANKING_FIELDS if MEASURES[name] in applicable]
    yield f"Models are ranked by {', then '.join(labels)}; the first that differs decides."


def _make_difference_row(leader: _Entry, rival: _Rival, measures: Sequence[Measure]) -> DifferenceRow:
    cells = []
    for measure in measures:
        difference = compute_difference(leader.metrics, rival.entry.metrics, measure.field_name)
        assert difference.interval
        notes = [" to ".join(map(measure.difference_template.format, difference.interval))]
        if difference.is_separated:
            notes.append("excludes zero")
        elif not any(difference.interval):
            notes = ["equal on every route"]
        cells.append(Cell(measure.difference_template.format(difference.value), notes))
    verdict = Cell("No", ["tied"])
    if rival.measure:
        verdict = Cell("Yes" if rival.is_separated else "No", [f"ranked by {rival.measure.label.lower()}"])
    return DifferenceRow(rival.entry.name, verdict, cells)
