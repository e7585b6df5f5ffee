"""The tables, CSV files and figures of dqn-compare, on runs with known scores."""

import csv
import math
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from documents import ROOT
from fake_runs import BREAKOUT, EVALUATION, PONG, RETURN, update_json, write_cleanrl_run, write_events, write_native_run
from matplotlib.image import imread

from dqn_tools.compare import command as compare
from dqn_tools.compare import curve_reports, plots, score_plots
from dqn_tools.human_scores import ATARI_100K, RANDOM_AND_HUMAN

RESULTS = ROOT / "docs/results"
# Pong: random -20.7, human 14.6. Breakout: 1.7 and 30.5. So these are 0% and 100%, then 100% and 200%.
TWO_GAMES = [(PONG, -20.7), (PONG, 14.6), (BREAKOUT, 30.5), (BREAKOUT, 59.3)]


@pytest.fixture(autouse=True)
def skip_unused_figures(request, monkeypatch):
    """Figures are slow, so only the tests that use the `figures` fixture create them."""
    if "figures" not in request.fixturenames:
        monkeypatch.setattr(curve_reports, "plot_curves", Mock())
        for name in [name for name in vars(score_plots) if name.startswith("plot_")]:
            monkeypatch.setattr(score_plots, name, Mock())


@pytest.fixture
def figures(monkeypatch):
    """By name, and not rendered."""
    figures = {}
    monkeypatch.setattr(plots, "save_figure", lambda figure, path: figures.update({path.name: figure}))
    return figures


def run_compare(run_dirs=(Path("runs"),), **changes):
    """Return the rows of each table, by its first heading."""
    compare.main(compare.Args(run_dirs, **changes))
    blocks = [block for block in Path("comparison/scores.md").read_text("utf-8").split("\n\n") if block[0] == "|"]
    tables = [[[cell.strip() for cell in line[2:-2].split(" | ")] for line in block.splitlines()] for block in blocks]
    return {rows[0][0]: rows[2:] for rows in tables}


def read_csv(name, *columns):
    rows = csv.DictReader(Path("comparison", name).read_text("utf-8-sig").splitlines())
    return [[row[column] for column in columns] for row in rows]


def read_curve(**filters):
    rows = read_csv("curves.csv", "steps", "value", "low", "high", *filters)
    return [[float(cell or "nan") for cell in row[:4]] for row in rows if row[4:] == list(filters.values())]


def get_legend_labels(figure):
    (legend,) = figure.legends
    return [text.get_text() for text in legend.texts]


def test_only_finished_distinct_seeds_are_scored(capsys):
    for seed, score in (1, 1), (2, 2), (3, 6):
        write_native_run(seed, score, seed=seed)
    write_native_run("unfinished", 1000, steps=50, seed=4)
    write_native_run("repeat", 1000, steps=90, seed=3)
    write_native_run("empty", 0, steps=0, seed=5)
    (write_native_run("corrupt", 1000, seed=6) / "config.json").write_text("{")
    mean = "3.00 ± 6.57"
    assert run_compare()["Algorithm"] == [["dqn", "Pong", "3 (+1 unfinished)", mean, mean, "1: 1.00; 2: 2.00; 3: 6.00"]]
    assert capsys.readouterr().err.count("Skipped") == 3
    rows = read_csv("scores.csv", "env_id", "seed", "score", "steps", "finished")
    assert rows[2:] == [[PONG, "3", "6", "100", "True"], [PONG, "4", "", "50", "False"]]
    assert float(read_csv("scores.csv", "human_normalised")[2][0]) == pytest.approx(26.7 / 35.3)
    assert run_compare(interval="bootstrap")["Algorithm"][0][3] == "3.00 (1.00 to 6.00)"


def test_nan_score_is_reported_and_skipped(capsys):
    write_native_run("nan", math.nan)
    assert run_compare()["Algorithm"] == [["dqn", "Pong", "1"]]
    write_native_run("finite", 5, seed=2)
    assert run_compare()["Algorithm"][0][2:5] == ["2", "5.00 (1 of them)", "5.00 (1 of them)"]
    assert "nan: its final evaluation is missing or not finite" in capsys.readouterr().err


def test_truncated_or_deleted_event_file_keeps_score(capsys):
    (truncated,) = write_native_run("truncated", 10).glob("events.*")
    truncated.write_bytes(truncated.read_bytes()[:300])
    write_native_run("deleted", 20, seed=2, log_events=False)
    assert run_compare()["Algorithm"] == [["dqn", "Pong", "2", "15.0", "1: 10.0; 2: 20.0"]]
    warnings = capsys.readouterr().err
    assert "truncated: its event files lack steps 31 to 100" in warnings
    assert "deleted: its event files lack steps 1 to" in warnings


def test_hours_axis_separates_hardware():
    write_native_run(1, 0)
    update_json(write_native_run(2, 0, seed=2) / "config.json", device="cuda")
    assert len(run_compare()["Algorithm"]) == 1
    assert [row[0] for row in run_compare(x="hours")["Algorithm"]] == [
        f"dqn, hardware={d} fp32" for d in ("cpu", "cuda")
    ]


def test_training_return_is_used_if_any_run_lacks_evaluation():
    write_cleanrl_run("a", 1, returns=[10, 20])
    assert run_compare()["Algorithm"] == [["dqn_atari", "Pong", "1", "15.0", "4.00", "1: 15.0"]]
    write_cleanrl_run("b", 2)
    tables = run_compare()
    assert tables["Algorithm"] == [["dqn_atari", "Pong", "2", "15.0 (1 of them)", "4.00", "1: 4.00; 2: 4.00"]]
    assert tables["Protocol of"] == [["dqn_atari", "scored_on=training sticky_actions=0"]]


def test_earlier_outputs_are_deleted_and_other_files_kept():
    write_native_run(1, 1)
    Path("comparison").mkdir()
    for name in "improvement.pdf", "scalar_loss.png", "notes.md", "mine.png":
        Path("comparison", name).touch()
    run_compare()
    assert {path.name for path in Path("comparison").iterdir()} == {*compare.TEXT_FILES, "notes.md", "mine.png"}


def test_values_come_from_final_evaluation():
    update_json(write_native_run(1, 1) / "evaluation.json", predicted_value=9, actual_value=6.5)
    assert run_compare()["Algorithm"][0][5:8] == ["9.00", "6.50", "2.50"]


def test_labels_are_escaped_and_scores_csv_round_trips():
    for index in 1, 2:
        write_native_run(index, index, exp_name='=A1|<b>,"é"_', load_model=index)
    assert run_compare(pool=("load_model",))["Algorithm"][0][0] == r'=A1\|\<b\>,"é"\_'
    assert read_csv("scores.csv", "label")[0] == read_csv("curves.csv", "label")[0] == ['\'=A1|<b>,"é"_']
    with pytest.raises(SystemExit, match="--out would overwrite"):
        run_compare((), published_scores=(Path("comparison/scores.csv"),))
    saved_path = Path("comparison/scores.csv").rename("saved.csv")
    assert run_compare((), published_scores=(saved_path,))["Score"] == [["Pong", "1.50"]]


def test_protocols_and_truncated_episodes_are_reported(capsys):
    for env_id in PONG, BREAKOUT:
        protocol = {"env_id": env_id, "max_frames": 400, "sticky_actions": 0.25, "fire_on_new_life": env_id == PONG}
        path = write_native_run(env_id, 0, env_id=env_id) / "evaluation.json"
        update_json(path, protocol=protocol, returns=[0, 0, 0], episodes_cut_off=2)
    Path("der.csv").write_text(f"label,env_id,score,episodes\nDER,{PONG},1,100\nDER,{BREAKOUT},1,100")
    tables = run_compare(published_scores=(Path("der.csv"),))
    assert (tables["Algorithm"][0][-1], tables["Human-normalized, %"][0][-1]) == ("2 of 3", "4 of 6")
    assert tables["Protocol of"] == [
        ["dqn", "max_frames=400 sticky_actions=0.25 fire_on_new_life=False/True", "3", "4 of 6"],
        ["DER", "sticky_actions=0", "100", ""],
    ]
    expected_row = ["3", "2", "max_frames=400 sticky_actions=0.25 fire_on_new_life=True"]
    assert read_csv("scores.csv", "episodes", "truncated_episodes", "protocol")[1] == expected_row
    for text in capsys.readouterr().out, Path("comparison/captions.md").read_text():
        assert [line for line in text.splitlines() if line.startswith("- ")] == [
            "- max_frames is 400 (dqn) and 108000 (random and human scores)",
            "- sticky_actions is 0.25 (dqn) and 0 (DER; random and human scores)",
            "- episodes is 3 (dqn) and 100 (DER)",
        ]


def test_scores_across_games_are_human_normalized(figures):
    for index, (env_id, score) in enumerate(TWO_GAMES):
        write_native_run(index, score, env_id=env_id, seed=index)
    interval = "100.0 (50.0 to 150.0)"
    assert run_compare(interval="bootstrap")["Human-normalized, %"] == [["dqn", "4", "2", interval, interval]]
    profile = figures["performance_profile"].axes[0].lines[0].get_xydata()
    np.testing.assert_allclose(profile, [[0, 1], [0, 0.75], [100, 0.25], [200, 0]], atol=1e-9)
    assert figures["by_game"].axes[0].lines[0].get_xdata() == pytest.approx([150, 50, 100])
    assert figures["final_scores"].axes[0].dataLim.intervaly.tolist() == [30.5, 59.3]
    assert read_curve(statistic="iqm")[-1] == pytest.approx([100, 100, 50, 150], abs=1e-4)
    assert figures["iqm_learning_curves"].axes[0].lines[0].get_xydata()[-1] == pytest.approx([100, 100])


def test_runs_from_csv_may_have_unequal_seed_counts():
    rows = [
        f"{env_id},{seed},{score},30,{seed or ''}" for seed, (env_id, score) in enumerate([*TWO_GAMES, (PONG, 49.9)])
    ]
    Path("mine.csv").write_text("\n".join(["env_id,seed,score,episodes,truncated_episodes", *rows]))
    tables = run_compare((), published_scores=(Path("mine.csv"),), interval="bootstrap")
    expected = ["mine", "Pong", "3", "14.6 (-20.7 to 49.9)", "0: -20.7; 1: 14.6; 4: 49.9", "5 of 60 (2 of 3 runs)"]
    assert tables["Algorithm"][1] == expected
    ((*cells, median, iqm, truncated),) = tables["Human-normalized, %"]
    assert (cells, truncated) == (["mine", "5", "2 to 3"], "10 of 120 (4 of 5 runs)")
    assert (median, iqm[:7]) == ("125.0 (66.7 to 183.3)", "136.1 (")


def test_published_means_are_compared_on_common_games(capsys):
    lines = ["label,env_id,score", f"Partial,{PONG},0", "Partial,AlienNoFrameskip-v4,0", "Human,Other-v0,1"]
    for index, game in enumerate(ATARI_100K):
        random, human = RANDOM_AND_HUMAN[game]
        write_native_run(index, random + (human - random) * index / 100, env_id=f"{game}-v4", log_events=False)
        lines.append(f"Human,{game}NoFrameskip-v4,{human}")
    Path("published.csv").write_text("\n".join(lines))
    tables = run_compare(published_scores=(Path("published.csv"),))
    assert tables["Final evaluation"][0] == ["Alien", "227.8", "0.00", "7,128"]
    expected = [["dqn", "26", "1", "12.5", "12.5"], ["Human", "means only", "", "100.0", "100.0"]]
    assert tables["Human-normalized, %"] == expected and "X" not in tables
    warnings = capsys.readouterr().err
    assert "envs: Other-v0" in warnings and "games are missing: Partial" in warnings


def test_atari_100k_baselines_have_published_medians():
    rows = run_compare((), published_scores=(RESULTS / "atari100k_published.csv",))["Human-normalized, %"]
    assert [row[2] for row in rows] == ["16.1", "18.9", "31.3", "39.6"]


def test_atari_100k_intervals_are_those_in_the_docs():
    page = (RESULTS.parent / "rainbow.md").read_text("utf-8")
    for method in "student", "bootstrap":
        (row,) = run_compare((), published_scores=(RESULTS / "atari100k.csv",), interval=method)["Human-normalized, %"]
        assert f"| 78 | {row[3]} | {row[4]} |" in page


def test_probability_of_improvement_needs_more_than_one_run():
    for index, (name, env_id, score) in enumerate([("a", "X", 1), ("b", "X", 2), ("a", "Y", 900), ("b", "Y", 900)]):
        write_native_run(index, score, exp_name=name, env_id=env_id)
    assert "X" not in run_compare()
    for env_id, score in ("X", 1), ("Y", 900):
        write_native_run(env_id, score, exp_name="a", env_id=env_id, seed=2)
    assert run_compare()["X"] == [["b", "a", "2", "0.75"]]


def test_curves_csv_has_every_seed_and_any_tag():
    for seed in 1, 2, 3:
        points = [(tag, step, seed * step) for step in (50, 100) for tag in ("loss", EVALUATION)]
        write_events(write_native_run(seed, 0, seed=seed, log_events=False), points, first_step=1)
    run_compare(tags=("loss",), interval="bootstrap")
    assert read_curve(tag="loss", statistic="mean") == [[50, 100, 50, 150], [100, 200, 100, 300]]
    assert [point[:2] for point in read_curve(tag="loss", seed="3")] == [[50, 150], [100, 300]]


def read_caption(name):
    (caption,) = [
        line for line in Path("comparison/captions.md").read_text("utf-8").splitlines() if f"**{name}." in line
    ]
    return caption


def write_curve(name, steps, values, tag=RETURN, **flags):
    """Write a finished run whose last step is the curve's."""
    flags |= {"total_timesteps": steps[-1], "log_frequency": steps[-1]}
    run_dir = write_native_run(name, values[-1], steps[-1], log_events=False, **flags)
    points = [(tag, step, value) for step, value in zip(steps, values, strict=True)]
    write_events(run_dir, [*points, (EVALUATION, steps[-1], values[-1])], first_step=1)


def test_missing_evaluation_is_interpolated_only_in_mean(figures):
    write_curve(1, [1000, 2000, 3000], [10, 20, 30], EVALUATION)
    write_curve(2, [1000, 3000], [20, 200], EVALUATION, seed=2)
    run_compare()
    assert figures["evaluation_curves"].axes[0].lines[1].get_xydata().tolist() == [[1000, 20], [3000, 200]]
    assert [point[:2] for point in read_curve(seed="2")] == [[1000, 20], [3000, 200]]
    assert [point[:2] for point in read_curve(statistic="mean")] == [[1000, 15], [2000, 65], [3000, 115]]
    caption = read_caption("evaluation_curves")
    assert "interpolated linearly" in caption and "needs 3 or more seeds" in caption


@pytest.mark.parametrize("pool", [(), ("total-timesteps",)])
def test_short_run_keeps_its_shape_beside_long_run(pool):
    for env_id in "A", "B":
        for seed, last_step in enumerate([100_000, 10_000_000]):
            steps = range(last_step // 400, last_step + 1, last_step // 400)
            write_curve(f"{env_id}{seed}", steps, np.linspace(0.05, 20, 400), env_id=env_id, seed=seed)
    Path("ranges.csv").write_text("env_id,low,high\nA,0,100\nB,0,100")
    run_compare(normalize=Path("ranges.csv"), pool=pool)

    short, long = (np.array(read_curve(tag=RETURN, env="A", seed=seed))[:, :2].T for seed in "01")
    assert short.shape == long.shape == (2, 50)
    np.testing.assert_allclose([short[1], long[1]], [short[0] / 5000, long[0] / 500_000], rtol=1e-5)
    steps, iqm = np.array(read_curve(tag=RETURN, statistic="iqm"))[:, :2].T
    is_short = steps <= 100_000
    assert is_short.sum() >= 40
    slope = (1 / 5000 + 1 / 500_000) / 2 if pool else 1 / 5000
    np.testing.assert_allclose(iqm[is_short], slope * steps[is_short], rtol=1e-5)


@pytest.mark.parametrize(
    ("smoothing", "point_count", "first_point"), [(None, 12, [5, 5]), (0, 100, [1, 1]), (0.5, 2, [25.5, 25.5])]
)
def test_smoothing_sets_bin_width(smoothing, point_count, first_point):
    write_curve(1, range(1, 101), range(1, 101))
    run_compare(smoothing=smoothing)
    for statistic in "run", "mean":
        points = read_curve(tag=RETURN, statistic=statistic)
        assert (len(points), points[0][:2]) == (point_count, first_point)


def test_seeds_set_axes_whether_or_not_their_lines_are_hidden(figures):
    for seed, score in enumerate([0, 10, 20]):
        write_curve(seed, [50, 100], [0, score], EVALUATION, seed=seed)
    for seed_lines, line_count, caption in (True, 4, "Thin lines: 3 seeds."), (False, 1, "Line: the mean of 3 seeds"):
        run_compare(seed_lines=seed_lines)
        (axis,) = figures["evaluation_curves"].axes
        assert (len(axis.lines), axis.get_ylim()) == (line_count, (-1, 21))
        assert axis.collections[0].get_paths()[0].get_extents().intervaly == pytest.approx([-14.84, 34.84], abs=0.01)
        assert caption in read_caption("evaluation_curves") and "interpolated" not in read_caption("evaluation_curves")
    assert figures["final_scores"].axes[0].get_ylim() == (-2, 22)


def test_normalize_file_gives_aggregates_on_any_envs(figures, capsys):
    for index, (env_id, score) in enumerate([("A", 10), ("A", 20), ("B", 100), ("B", 300), ("C", 0)]):
        write_native_run(index, score, env_id=env_id, seed=index)
    Path("ranges.csv").write_text("env_id,low,high\nA,10,20\nB,-100,100\nUnused,0,1")
    assert run_compare(normalize=Path("ranges.csv"))["Normalized, %"] == [["dqn", "4", "2", "100.0", "100.0"]]
    assert "does not list these envs: C" in capsys.readouterr().err
    assert read_csv("scores.csv", "normalized") == [["0.0"], ["1.0"], ["1.0"], ["2.0"], [""]]
    assert read_curve(statistic="iqm")[-1][:2] == [100, 100]
    assert figures["by_game"].axes[0].lines[0].get_xdata() == pytest.approx([150, 50, 100])
    profile = figures["performance_profile"].axes[0]
    assert (profile.get_xlabel(), profile.lines[0].get_xdata().tolist()) == ("Normalized score (%)", [0, 0, 100, 200])
    captions = Path("comparison/captions.md").read_text("utf-8")
    assert "human" not in captions and "needs 3 or more seeds on every env" in read_caption("across_games")


def test_aggregates_need_common_envs(capsys):
    Path("means.csv").write_text("label,env_id,score\nx,Pong-v4,1\ny,Breakout-v4,1")
    assert "Human-normalized, %" not in run_compare((), published_scores=(Path("means.csv"),))
    assert "fewer than 2 envs in common" in capsys.readouterr().err


def test_only_renamed_labels_have_math(figures):
    math_name, text_label = r"Q($\lambda$) 5% \$", r"$\bad$"
    rows = [f"{label},A,{seed},{sign * seed}" for label, sign in (("q", 1), (text_label, -1)) for seed in (1, 2, 6)]
    Path("runs.csv").write_text("\n".join(["label,env_id,seed,score", *rows]))
    tables = run_compare((), published_scores=(Path("runs.csv"),), rename={"q": math_name})
    assert tables["X"][0][:2] == [math_name, r"\$\\bad\$"]

    legend_texts = figures["final_scores"].legends[0].texts
    assert [(text.get_text(), text.get_parse_math()) for text in legend_texts] == [
        (math_name, True),
        (text_label, False),
    ]
    axis = figures["improvement"].axes[0]
    assert [side.get_yticklabels()[0].get_parse_math() for side in (axis, *axis.child_axes)] == [True, False]

    lines = Path("comparison/scores.tex").read_text("utf-8").splitlines()
    assert lines[lines.index(r"\toprule") - 1 : lines.index(r"\bottomrule")] == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"Score & Q($\lambda$) 5{\%} {\$} & {\$}{\textbackslash}bad{\$} \\",
        r"\midrule",
        r"A & 3.00 $\pm$ 6.57 & $-$3.00 $\pm$ 6.57 \\",
    ]
    assert [line for line in lines if line.startswith(r"\label")] == [r"\label{tab:scores}", r"\label{tab:improvement}"]


def test_math_label_wraps_only_outside_math():
    label = r"Q at $a + b + c$ or $d$"
    assert plots.FigureWriter(Path(), math_labels={label}).wrap_label(label, 0.3) == "Q at\n$a + b + c$\nor $d$"


def test_published_curves_and_tags_are_plotted(capsys, figures):
    write_native_run(1, 3)
    (path := Path("published.csv")).write_text(f"label,env_id,step,score\nx,Pong-v5,50,1\nx,{PONG},50,2")
    run_compare(published=path, tags=(RETURN,))
    for name in "learning_curves", "scalar_charts_episodic_return":
        assert figures[name].axes[0].lines[-1].get_xydata().tolist() == [[50, 2]]
    assert "no run has these envs: Pong-v5" in capsys.readouterr().err
    path.write_text("label,env_id,step,score\nx,Pong-v5,50,1")
    with pytest.raises(SystemExit, match=f"envs Pong-v5. The runs have {PONG}"):
        run_compare(published=path)


def test_algorithms_are_renamed_selected_and_ordered(figures):
    for index, name in enumerate("aabbcc"):
        write_native_run(index, index, exp_name=name, seed=index, log_events=False)
    tables = run_compare(rename={"c": "_$C"}, select=("_$C", "a"), width=4, height=2)
    assert [row[0] for row in tables["Algorithm"]] == [r"\_\$C", "a"]
    assert (
        get_legend_labels(figures["final_scores"]) == get_legend_labels(figures["performance_profile"]) == ["_$C", "a"]
    )
    assert [label.get_text() for label in figures["improvement"].axes[0].get_yticklabels()] == ["_$C"]
    assert {tuple(figure.get_size_inches()) for figure in figures.values()} == {(4, 2)}


def test_figure_is_saved_as_png_and_vector_pdf(capsys):
    writer = plots.FigureWriter(Path(), height=1, styles=plots.assign_styles(["$\\bad{ " * 12]))
    figure, _ = writer.create_subplots(1)
    writer.add_legend(figure, writer.make_handles(writer.styles))
    writer.save(figure, "a.b")
    assert imread("a.b.png").shape[:2] == (200, 660) and figure.legends[0].get_window_extent().width <= 660
    pdf = Path("a.b.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/Subtype /Image" not in pdf
    assert capsys.readouterr().err == ""
    figure.set_figheight(0.2)
    plots.apply_layout(figure, "tiny")
    assert "tiny overlap: increase --width or --height" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"select": ("c",)}, "--select: no algorithm has the label 'c'. The labels are:\n  a\n  b"),
        ({"rename": {"c": "d"}}, "--rename: no algorithm has the label 'c'"),
        ({"rename": {"a": "b"}}, "--rename: 'b' must be nonempty and unique"),
        ({"tags": ("loss",)}, f"no run has the scalar 'loss'. Logged tags include {RETURN}"),
        ({"rename": {"a": r"$\lamda$"}}, r"(?s)--rename: the math in '\$\\lamda\$' is invalid.*Unknown symbol"),
        ({"smoothing": 0.99}, "--smoothing must be 0, or from 0.0001 to 0.5, got 0.99"),
        ({"smoothing": math.nan}, "--smoothing must be 0"),
        ({"normalize": Path("ranges.csv")}, "--normalize must list at least 2 of the compared envs, which are Pong."),
        ({"width": math.nan}, "--width must be from 2 to 30 inches"),
        ({"published_scores": (Path("a.csv"),)}, "the label 'a' of published results is already in use"),
    ],
)
def test_invalid_flags_are_rejected_before_writing(changes, message):
    for name in "ab":
        write_native_run(name, 0, exp_name=name)
    Path("a.csv").write_text(f"env_id,seed,score\n{PONG},1,0")
    Path("ranges.csv").write_text(f"env_id,low,high\n{PONG},0,1\nOther-v0,0,1")
    with pytest.raises(SystemExit, match=message):
        run_compare(**changes)
    assert not Path("comparison").exists()
