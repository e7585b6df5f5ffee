"""Published curves and scores, as spreadsheets save them."""

from pathlib import Path

import pytest

from dqn_tools.compare.final_scores import Result
from dqn_tools.compare.normalization import read_normalization
from dqn_tools.compare.published import read_curves, read_scores


def write_csv(text, name="published.csv"):
    Path(name).write_bytes(text.encode())
    return Path(name)


@pytest.mark.parametrize(
    "text",
    [
        "label,env_id,step,score\nx,A,100000,-1234.5",
        "\ufeffLabel, Env ID, step, score\r\nx, A, 1e5, -1234.5\r\n,,,\r\n",
        'label,env_id,step,score\nx,A,"100,000","-1,234.5"',
        'label,env_id,step,score\nx,A,100000,"-1234,5"',
        "env_id;label;step;score\nA;x;100.000;-1.234,5",
        "env_id;label;step;score\nA;x;100000;-1234,5",
        "label\tenv_id\tstep\tscore\nx\tA\t100\u202f000\t\N{MINUS SIGN}1 234,5",
        "sep=;\nlabel;env_id;step;score\nx;A;100'000;-1234.5",
        "Results, by step; from the paper\n\n,label,env_id,step,score,source,\n,x,A,100000,-1234.5,table 1,",
    ],
)
def test_locale_variants_give_same_curve(text):
    assert read_curves(write_csv(text)) == {"A": {"x": [(100_000, -1234.5)]}}


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("label,env_id,step,score\nx,A,10,1.234", 1.234),
        ("label;env_id;step;score\nx;A;10;1.234\nx;A;20;0.5", 1.234),
        ("label;env_id;step;score\nx;A;10;1.234\nx;A;20;0,5", 1234),
        ("label;env_id;step;score\nx;A;10;1.234\nx;A;20.000;7", 1234),
    ],
)
def test_decimal_separator_is_inferred_from_other_rows(text, score):
    assert read_curves(write_csv(text))["A"]["x"][0] == (10, score)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label;env_id;step;score\nx;A;10;1.234", "line 2: '1.234' may be 1234 or 1.2340"),
        ('label,env_id,step,score\nx,A,10,"1,234"', "line 2: '1,234' may be 1234 or 1.2340"),
        ("label;env_id;step;score\nx;A;100.000;1.5", "line 2: '1.5' and '100.000' disagree"),
        ("label,env_id,step,score\nx,A,10,-1,5", "line 2: .* must have 4 cells"),
        ("label,env_id,step,score\nx,A,10M,1", "the step '10M' must be a plain number"),
        ("label,env_id,step,score\nx,A,10,nan", "the score 'nan' must be a plain number"),
        ("label,env_id,step,score\n,A,10,1", "the label is empty"),
        ("label,env_id,step,score,score\nx,A,10,1,2", "two columns named score"),
        ("env_id;label;score", "lacks step"),
        ("label,env_id,step,score", "no rows"),
    ],
)
def test_ambiguous_or_invalid_file_is_rejected(text, message):
    with pytest.raises(SystemExit, match=message):
        read_curves(write_csv(text))


def test_scores_are_means_or_runs():
    runs = 'env_id,seed,score,episodes,truncated_episodes,protocol\nA,1,2,"1,000",5,"epsilon=0.10, x={a: 1}"\n'
    files = [write_csv("label,env_id,score\nx,A,1"), write_csv(runs + "A,2,3,30.0,,no-op starts\nA,3,,,,", "mine.csv")]
    expected_runs = [
        Result("1", 2, {"epsilon": "0.1", "x": "{a: 1}"}, 1000, 5),
        Result("2", 3, {"description": "no-op starts"}, 30, None),
    ]
    assert read_scores(files) == ({"A": {"x": [Result("", 1)], "mine": expected_runs}}, ["x", "mine"])


def test_summary_row_is_skipped_and_float_seed_is_integer(capsys):
    results, _ = read_scores([write_csv("env_id,seed,score\nA,1.0,2\nMedian,,2")])
    assert results == {"A": {"published": [Result("1", 2)]}}
    assert "line 3, since 'Median' is a summary" in capsys.readouterr().err


def test_ids_of_one_game_are_merged(capsys):
    results, _ = read_scores([write_csv("env_id,seed,score\nPong-v4,1,1\nPongNoFrameskip-v4,1,2\nALE/Pong-v5,2,3")])
    expected = [Result("1", 1, {"sticky_actions": "0"}), Result("2", 3, {"sticky_actions": "0.25"})]
    assert results == {"Pong": {"published": expected}}
    assert "line 3, which repeats the game" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,env_id,score\nx,A,1\nx,A,2", "line 3: a second"),
        ("agent,env_id,score\nx,A,1", "label"),
        ("seed,env_id,score,episodes\n1,A,1,2.5", "episodes must be a nonnegative integer, got '2.5'"),
        ("seed,env_id,score,episodes,truncated_episodes\n1,A,1,2,3", "episodes must be at least 3"),
    ],
)
def test_invalid_scores_are_rejected(text, message):
    with pytest.raises(SystemExit, match=message):
        read_scores([write_csv(text)])


@pytest.mark.parametrize(
    "text",
    [
        "env_id,low,high\nMinAtar/A-v1,-0.5,1200\nALE/Pong-v5,-21,21",
        "\ufeffRanges\r\n\r\nHigh;Env ID;Low;score\r\n1.200;MinAtar/A-v1;-0,5;\r\n21;Pong;-21;\r\n21;Pong-v4;-21;\r\n",
    ],
)
def test_normalization_file_gives_range_by_env(text):
    assert read_normalization(write_csv(text)).ranges == {"MinAtar/A-v1": (-0.5, 1200), "Pong": (-21, 21)}


def test_invalid_normalization_file_is_rejected():
    messages = {
        "A,2,2": "line 2: high must be greater than low, got low=2 and high=2",
        "A,0,1\nA,0,2": "line 3: A already has another low and high",
        "A,,1": "line 2: the low '' must be a plain number",
    }
    for rows, message in messages.items():
        with pytest.raises(SystemExit, match=message):
            read_normalization(write_csv(f"env_id,low,high\n{rows}"))
