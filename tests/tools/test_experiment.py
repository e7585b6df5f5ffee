"""The commands in sequence, on a real script: copy it, sweep it, and compare."""

import csv
import json
from pathlib import Path

import pytest
from documents import ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dqn_tools import scripts
from dqn_tools.compare import command as compare
from dqn_tools.compare import plots
from dqn_tools.runs.logs import EVALUATION, RETURN, read_run
from dqn_tools.sweep import command as sweep

MY_ENVS = """
import gymnasium as gym
gym.register("Mine-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=500)
"""


def test_script_is_copied_without_overwriting():
    assert {"cartpole_ddqn", "dqn_atari", "maddpg_per"} <= scripts.find_installed_scripts().keys()
    scripts.main(scripts.Args("maddpg_per"))
    assert Path("maddpg_per.py").read_bytes() == (ROOT / "extras/maddpg_per.py").read_bytes()
    for name, message in ("maddpg_per", "exists already"), ("absent", "not one of the installed scripts: cartpole"):
        with pytest.raises(SystemExit, match=message):
            scripts.main(scripts.Args(name))


def test_real_sweep_and_comparison(capsys, monkeypatch):
    Path("my_envs.py").write_text(MY_ENVS)
    args = sweep.Args(
        ("cartpole_ddqn --exp-name '$x^^{|<b>$'",), ("my_envs:Mine-v0",), (7,), ("double=false",), cores=1
    )
    assert sweep.main(args, ["--total-timesteps", "300", "--learning-starts", "250", "--eval-frequency", "100"]) == 0
    (run_dir,) = Path("runs/sweep").iterdir()
    evaluation = json.loads((run_dir / "evaluation.json").read_text())
    assert f"|finished|300|{evaluation['mean_return']:.1f}|" in capsys.readouterr().out.replace(" ", "")
    curves, accumulator = read_run(run_dir).curves, EventAccumulator(str(run_dir), {"scalars": 0}).Reload()
    for tag in RETURN, EVALUATION:
        assert curves[tag][:, [0, 2]].tolist() == [[point.step, point.value] for point in accumulator.Scalars(tag)]

    figure_names = set()
    monkeypatch.setattr(plots, "save_figure", lambda _, path: figure_names.add(path.name))
    compare.main(compare.Args((Path("runs"),)))
    assert figure_names == {*compare.MEAN_FIGURES, "final_scores"}
    (row,) = csv.DictReader(Path("comparison/scores.csv").read_text("utf-8-sig").splitlines())
    assert (row["label"], row["env_id"], row["seed"]) == ("'$x^^{|<b>$", "my_envs:Mine-v0", "7")
    assert (float(row["score"]), row["episodes"], row["truncated_episodes"]) == (evaluation["mean_return"], "1", "0")
    assert row["protocol"].startswith("epsilon=0 max_steps=")
