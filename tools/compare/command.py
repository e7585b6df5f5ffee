"""Compare algorithms over seeds and envs: learning curves, predicted against actual value, and final scores.

Reads every run under the given directories, CleanRL's included. Runs are aggregated only if they differ in nothing but
their seed.

    dqn-compare runs/sweep
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path

import tyro

from dqn_tools.compare import aggregates, published, score_plots, score_tables
from dqn_tools.compare.curve_reports import (
    IQM_FIGURES,
    MEAN_FIGURES,
    TAG_FIGURE_PREFIX,
    report_iqm_curves,
    report_mean_curves,
)
from dqn_tools.compare.curves import CurveOptions, XAxis, write_curves_csv
from dqn_tools.compare.final_scores import ResultsByEnv, Scores, collect_scores
from dqn_tools.compare.intervals import IntervalMethod
from dqn_tools.compare.label_math import find_math_labels
from dqn_tools.compare.labels import apply_labels, select_labels
from dqn_tools.compare.normalization import (
    HUMAN_NORMALIZATION,
    Normalization,
    read_normalization,
    validate_normalized_envs,
)
from dqn_tools.compare.plots import SUFFIXES, FigureWriter, assign_styles
from dqn_tools.compare.table_formats import Table, format_latex, format_markdown
from dqn_tools.console import escape_markdown, exit_with_error, parse_arguments, run_command
from dqn_tools.human_scores import get_env_name
from dqn_tools.runs.groups import Groups, flatten_groups, group_runs
from dqn_tools.runs.search import find_runs, validate_tags

FIGURES = *MEAN_FIGURES, *IQM_FIGURES, "final_scores", "by_game", "across_games", "performance_profile", "improvement"
TEXT_FILES = "scores.md", "scores.tex", "scores.csv", "curves.csv", "captions.md"
MIN_SMOOTHING, MAX_SMOOTHING = 0.0001, 0.5


@dataclass
class Args:
    run_dirs: tyro.conf.Positional[tuple[Path, ...]] = ()  # run directories, or directories with runs at any depth
    out: Path = Path("comparison")  # gets the figures as PNG and PDF, their captions, the tables and the CSV files
    select: tuple[str, ...] = ()  # show only these labels, in this order
    rename: dict[str, str] = field(default_factory=dict)  # pairs of a label and its new name, which may have $math$
    pool: tuple[str, ...] = ()  # also aggregate runs that differ in these flags: load-model
    tags: tuple[str, ...] = ()  # also plot these logged scalars: losses/td_loss
    x: XAxis = "steps"  # the curves' x axis; hours exclude pauses, and separate CPU runs from GPU runs
    smoothing: float | None = None  # the fraction of a run that each point averages; None: depends on its length
    seed_lines: bool = True  # draw each seed's curve behind the mean
    interval: IntervalMethod = "student"  # student: t and binomial intervals, made for few seeds; bootstrap: rliable's
    normalize: Path | None = None  # for aggregates across envs: a CSV file with env_id, low, high; None: Atari's scores
    width: float | None = None  # of each figure, in inches; None: 3.3 for one panel, 6.75 for more
    height: float | None = None  # of each figure, in inches; None: depends on its content
    published: Path | None = None  # curves to draw beside the runs': a CSV file with label, env_id, step, score
    published_scores: tuple[Path, ...] = ()  # final scores to include: CSV files with env_id, score, and label or seed


@dataclass
class Comparison:
    labels: list[str]  # in display order
    groups: Groups
    published_curves: published.PublishedCurves  # by env name
    published_results: ResultsByEnv
    normalization: Normalization


def validate_args(args: Args) -> None:
    if not (args.run_dirs or args.published_scores):
        exit_with_error("name a directory with runs, as in: dqn-compare runs")
    if args.published and args.x != "steps":
        exit_with_error("--published curves are in steps, so they need --x steps")
    for flag, value in {"--published": args.published, "--tags": args.tags, "--pool": args.pool}.items():
        if value and not args.run_dirs:
            exit_with_error(f"{flag} needs a directory with runs")
    for flag, inches, minimum in ("--width", args.width, 2), ("--height", args.height, 1):
        if inches is not None and not minimum <= inches <= 30:
            exit_with_error(f"{flag} must be from {minimum} to 30 inches, got {inches}")
    if args.smoothing and not MIN_SMOOTHING <= args.smoothing <= MAX_SMOOTHING:
        exit_with_error(f"--smoothing must be 0, or from {MIN_SMOOTHING} to {MAX_SMOOTHING}, got {args.smoothing}")


def load_comparison(args: Args) -> Comparison:
    normalization = read_normalization(args.normalize.expanduser()) if args.normalize else HUMAN_NORMALIZATION
    curves = published.read_curves(args.published.expanduser()) if args.published else {}
    results, result_labels = published.read_scores([path.expanduser() for path in args.published_scores])
    groups: Groups = {}
    if args.run_dirs:
        runs = find_runs([root.expanduser() for root in args.run_dirs], args.tags)
        validate_tags(args.tags, runs)
        for run in runs if args.x == "hours" else []:
            run.settings["hardware"] = run.hardware
        groups = group_runs(runs, args.pool)
        curves = published.select_matching_envs("--published", curves, {run.env_id for run in runs})
        curves = {get_env_name(env_id): by_label for env_id, by_label in curves.items()}
        results = published.select_matching_envs("--published-scores", results, groups)
    run_labels = sorted({label for _, label, _ in flatten_groups(groups)})
    published_labels = dict.fromkeys([*result_labels, *(label for by_label in curves.values() for label in by_label)])
    names = select_labels([*run_labels, *published_labels], args.rename, args.select)

    groups = apply_labels(groups, names)
    results = apply_labels(results, names)
    if args.normalize:
        validate_normalized_envs(normalization, groups.keys() | results.keys())
    return Comparison(list(names.values()), groups, apply_labels(curves, names), results, normalization)


def clear_outputs(output_directory: Path, input_files: list[Path]) -> None:
    """Delete an earlier comparison's files, which could be mistaken for this one's."""
    patterns = [*TEXT_FILES, *(name + suffix for name in [*FIGURES, f"{TAG_FIGURE_PREFIX}*"] for suffix in SUFFIXES)]
    outputs = [path for pattern in patterns for path in output_directory.glob(pattern)]
    if overwritten := {path.expanduser().resolve() for path in input_files} & {path.resolve() for path in outputs}:
        exit_with_error(f"--out would overwrite the input {min(overwritten)}; choose another directory")
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in outputs:
        path.unlink()


def report_curves(writer: FigureWriter, comparison: Comparison, args: Args) -> None:
    options = CurveOptions(args.x, args.interval, args.smoothing, args.seed_lines)
    curves = report_mean_curves(writer, comparison.groups, comparison.published_curves, args.tags, options)
    curves += report_iqm_curves(writer, comparison.groups, comparison.normalization, options)
    write_curves_csv(curves, args.x, writer.output_directory / "curves.csv")


def report_scores(
    writer: FigureWriter, scores: Scores, normalization: Normalization, method: IntervalMethod
) -> tuple[list[Table], str]:
    """Save the figures of final scores and scores.tex. Return the tables of scores.md, and any protocol differences."""
    score_plots.plot_final_scores(writer, scores, method)
    summaries = {}
    normalized = aggregates.normalize_scores(scores, normalization)
    if normalized:
        score_plots.plot_games(writer, normalized, scores, normalization)
        summaries["aggregates"] = aggregates.report_aggregates(writer, scores, normalized, normalization, method)
    aggregates.report_performance_profile(writer, scores, normalized, normalization, method)
    if improvement := aggregates.report_improvement(writer, scores, method):
        summaries["improvement"] = improvement

    latex = format_latex({"scores": score_tables.make_envs_table(scores, method)} | summaries, writer.math_labels)
    write_sections(writer.output_directory / "scores.tex", [latex])

    tables = [score_tables.make_envs_table(scores)] if scores.published or len(scores.by_env) > 1 else []
    tables += [*summaries.values(), score_tables.make_protocols_table(scores)]
    is_human_normalized = bool(normalized) and normalization is HUMAN_NORMALIZATION
    return tables, score_tables.format_protocol_differences(scores, is_human_normalized)


def write_sections(path: Path, sections: list[str]) -> str:
    text = "\n\n".join(filter(None, sections))
    path.write_text(f"{text}\n", encoding="utf-8")
    return text


def main(args: Args) -> None:
    validate_args(args)
    math_labels = find_math_labels(args.rename.values())
    comparison = load_comparison(args)
    groups, labels = comparison.groups, comparison.labels
    scores = collect_scores(groups, comparison.published_results, labels)
    output_directory = args.out.expanduser()
    clear_outputs(output_directory, [*args.published_scores, *filter(None, [args.published, args.normalize])])

    writer = FigureWriter(output_directory, args.width, args.height, assign_styles(labels), math_labels)
    if groups:
        score_tables.write_scores_csv(groups, scores.metric, comparison.normalization, output_directory / "scores.csv")
        report_curves(writer, comparison, args)
    tables: list[Table] = []
    protocol_differences = ""
    if scores.by_env:
        tables, protocol_differences = report_scores(writer, scores, comparison.normalization, args.interval)
    if runs_table := score_tables.make_runs_table(groups, scores, labels, args.interval):
        tables.insert(0, runs_table)

    captions = [f"**{name}.** {escape_markdown(caption)}" for name, caption in writer.captions.items()]
    write_sections(output_directory / "captions.md", [*captions, protocol_differences])
    sections = [format_markdown(table, math_labels) for table in tables]
    text = write_sections(output_directory / "scores.md", [*sections, protocol_differences])
    print(f"{text}\n\nThe figures, their captions and these tables are in {output_directory}")


def cli() -> None:
    run_command(lambda: main(parse_arguments(Args, sys.argv[1:], __doc__)))
