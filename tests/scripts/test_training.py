"""Whole runs: their seeds, their logs, and divergence."""

import json
import re
from pathlib import Path

import pytest
from helpers import (
    BREAKOUT,
    DISTINCT_LOOPS,
    are_weights_equal,
    cartpole_ddqn,
    double_dqn_atari,
    get_test_id,
    load_tensors,
    macro_ddqn_vizdoom,
    raises_run_error,
    read_scalars,
    train,
)
from helpers import dueling_ddqn_per_atari as dueling

from dqn_extras import maddpg_per
from dqn_replay import ReplayBuffer

pytestmark = pytest.mark.usefixtures("small_networks", "fake_games")


@pytest.mark.parametrize(
    ("changes", "stack"),
    [({"network": "compact"}, 3), ({"dueling": False, "optimizer": "rmsprop", "loss": "huber"}, 4)],
)
def test_first_update_waits_for_complete_return(changes, stack):
    directory = train(dueling, learning_starts=0, total_timesteps=20, n_step=3, **changes)
    assert load_tensors(directory, "checkpoint.pt")["optimizer"][0]["step"] == 4
    assert ReplayBuffer.load(directory / "checkpoint-20.replay").stack == stack


def test_progress_bar_shows_warm_up(capsys):
    train(cartpole_ddqn, total_timesteps=200)
    assert re.search(r"warm-up, replay buffer .*200/200", capsys.readouterr().err)


@pytest.mark.parametrize("script", DISTINCT_LOOPS, ids=get_test_id)
def test_seed_determines_weights(script):
    env = BREAKOUT if script is double_dqn_atari else {}  # the Atari scripts share their env code
    if script is macro_ddqn_vizdoom:
        env = {"train_frequency": 16, "eval_max_steps": 2}  # its network is large

    def train_weights(run_dir, **changes):
        return load_tensors(train(script, run_dir=run_dir, learning_starts=16, total_timesteps=32, **env | changes))

    first = train_weights("first")
    assert are_weights_equal(first, train_weights("again", eval_frequency=24, eval_episodes=2))
    assert not are_weights_equal(first, train_weights("other", seed=2))
    assert [step for step, _ in read_scalars("again")["eval/episodic_return"]] == [24, 32]


def test_logged_tags_and_files(capsys):
    changes = {"env_id": "ALE/Breakout-v5", "total_timesteps": 800, "learning_starts": 690, "exploration_fraction": 0.5}
    directory = train(double_dqn_atari, run_dir=None, save_model=True, end_e=0.2, eval_max_frames=9000, **changes)
    assert re.fullmatch(r"runs/ALE_Breakout-v5__double_dqn_atari__1__\d+", directory.as_posix())
    logged = read_scalars(directory)
    assert set(logged) == {
        *(f"charts/{name}" for name in ("episodic_return", "episodic_length", "SPS", "epsilon", "learning_rate")),
        *(f"losses/{name}" for name in ("td_loss", "q_values", "grad_norm")),
        *(f"eval/{name}" for name in ("episodic_return", "predicted_value", "actual_value")),
    }
    assert [value for _, value in logged["charts/epsilon"]] == pytest.approx([0.8, 0.6, 0.4] + [0.2] * 4)
    step, frames = logged["charts/episodic_length"][0]
    assert -4 < frames - 4 * step / 2 < 30  # two envs, and up to 29 no-ops
    assert are_weights_equal(load_tensors(directory), load_tensors(directory, "double_dqn_atari.cleanrl_model"))
    assert (directory / "double_dqn_atari.py").read_bytes() == Path(double_dqn_atari.__file__).read_bytes()
    assert json.loads((directory / "config.json").read_text())["args"].items() >= changes.items()
    assert re.search(r"replay buffer \d+ of \d+ MB.*800/800 .*, return \d\.\d", capsys.readouterr().err)


@pytest.mark.parametrize("script", [double_dqn_atari, dueling, cartpole_ddqn, maddpg_per], ids=get_test_id)
@pytest.mark.parametrize("log_frequency", [10, 1000])
def test_divergence_keeps_checkpoint(script, log_frequency):
    with raises_run_error(r"not finite at step [23]\d\d"):
        train(script, learning_rate=1e18, checkpoint_frequency=100, log_frequency=log_frequency)
    assert load_tensors("run", "checkpoint.pt")["step"] == 200
    assert all(tensor.isfinite().all() for tensor in load_tensors("run").values())
