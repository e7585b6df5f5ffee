"""The training loops, through train()."""

import json
import math
import re
from importlib.metadata import PackageNotFoundError
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import (
    DISTINCT_LOOPS,
    FAST_ENV,
    are_weights_equal,
    cartpole_ddqn,
    double_dqn_atari,
    get_test_id,
    load_tensors,
    make_args,
    posix_only,
    raises_run_error,
    read_evaluation,
    read_scalars,
    select_fast_env,
    train,
)
from helpers import dueling_ddqn_per_atari as dueling
from pydantic import ValidationError

from dqn_extras import ddqn_vizdoom, maddpg_per, rainbow_atari
from dqn_replay import ReplayBuffer


def record_call_steps(monkeypatch, script, method):
    steps = []
    monkeypatch.setattr(script.Agent, method, lambda agent, *_: steps.append(agent.step))
    return steps


@pytest.mark.parametrize("num_envs", [1, 3, 16])
def test_frequencies_are_independent_of_num_envs(num_envs, monkeypatch):
    updates, copies = (
        record_call_steps(monkeypatch, double_dqn_atari, method)
        for method in ("update_network", "update_target_network")
    )
    saves = []
    monkeypatch.setattr(
        double_dqn_atari.RunDirectory, "save_checkpoint", lambda _, agent, replay: saves.append(agent.step)
    )
    frequencies = {"target_network_frequency": 50, "eval_frequency": 250, "checkpoint_frequency": 200}
    logged = read_scalars(
        train(double_dqn_atari, num_envs=num_envs, total_timesteps=701, learning_starts=100, **FAST_ENV | frequencies)
    )
    assert updates == list(range(104, 701, 4))
    assert copies == list(range(150, 701, 50))

    def get_iteration_ends(*steps):
        return [math.ceil(step / num_envs) * num_envs for step in steps]

    logged_steps = [step for step in get_iteration_ends(*range(100, 701, 100)) if step < 701]
    assert [step for step, _ in logged["charts/epsilon"]] == logged_steps
    assert [step for step, _ in logged["eval/episodic_return"]] == [*get_iteration_ends(250, 500), 701]
    assert saves == [*get_iteration_ends(200, 400, 600), 701]


@pytest.mark.parametrize("script", DISTINCT_LOOPS, ids=get_test_id)
def test_gradient_steps(script):
    directory = train(
        script, train_frequency=5, gradient_steps=3, learning_starts=10, total_timesteps=20, **select_fast_env(script)
    )
    assert load_tensors(directory, "checkpoint.pt")["optimizer"][0]["step"] == 6


def test_progress_bar_shows_warm_up(capsys):
    train(cartpole_ddqn, total_timesteps=200)
    assert re.search(r"warm-up, replay buffer .*200/200", capsys.readouterr().err)


def test_target_per_episode(monkeypatch):
    copies = record_call_steps(monkeypatch, cartpole_ddqn, "update_target_network")
    logged = read_scalars(train(cartpole_ddqn, target_per_episode=True, learning_starts=0))
    assert copies == [step for step, _ in logged["charts/episodic_return"]]
    assert copies == np.cumsum([value for _, value in logged["charts/episodic_return"]]).tolist()


@pytest.mark.parametrize("script", DISTINCT_LOOPS, ids=get_test_id)
def test_seed_determines_weights(script):
    env = {} if script is double_dqn_atari else select_fast_env(script)  # the Atari scripts share their env code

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


@pytest.mark.parametrize("script", [double_dqn_atari, dueling, cartpole_ddqn], ids=get_test_id)
def test_gradient_clipping(script):
    logged, applied = [], []
    changes = {"learning_starts": 99, "total_timesteps": 101} | select_fast_env(script)
    for limit in 0, 1e-4:
        directory = train(script, run_dir=str(limit), max_grad_norm=limit, **changes)
        logged += read_scalars(directory)["losses/grad_norm"]
        moments = load_tensors(directory, "checkpoint.pt")[
            "optimizer"
        ].values()  # after one step, a tenth of the gradient
        applied.append(10 * np.linalg.norm([state["exp_avg"].norm() for state in moments]))
    assert logged == [(100, pytest.approx(applied[0], rel=1e-3))] * 2
    assert applied[1] == pytest.approx(1e-4, rel=1e-3) and applied[0] > 1e-3


@pytest.mark.parametrize("prioritized", [True, False])
def test_priorities_are_td_errors(prioritized):
    args = make_args(dueling, prioritized_replay=prioritized, prioritized_replay_alpha=1, batch_size=8, num_envs=1)
    agent, replay = dueling.Agent(args), dueling.make_replay_buffer(args)
    for parameter in *agent.q_network.parameters(), *agent.target_network.parameters():
        parameter.data.zero_()  # so that each TD error is its row's reward
    for reward in 0, 1, -3:
        replay.add(np.zeros((1, 84, 84), np.uint8), [0], [reward], [False], [reward == 0])
    agent.step = 150
    agent.update_network(replay)
    agent.update_priorities(replay)
    assert agent.get_beta() == pytest.approx(0.7)
    assert (replay.sample(2000).ids == 2).mean() == pytest.approx(0.75 if prioritized else 0.5, abs=0.03)


@pytest.mark.parametrize(
    "changes", [{"network": "compact", "n_step": 3}, {"dueling": False, "optimizer": "rmsprop", "loss": "huber"}]
)
def test_ablations_train(changes):
    directory = train(dueling, learning_starts=0, total_timesteps=20, **changes)
    assert load_tensors(directory, "checkpoint.pt")["optimizer"][0]["step"] == 5 - (changes.get("n_step") == 3)
    assert ReplayBuffer.load(directory / "checkpoint-20.replay").stack == (3 if "network" in changes else 4)


@pytest.mark.parametrize("script", [double_dqn_atari, dueling, cartpole_ddqn, maddpg_per], ids=get_test_id)
@pytest.mark.parametrize("log_frequency", [10, 1000])
def test_divergence_keeps_checkpoint(script, log_frequency):
    with raises_run_error(r"not finite at step [23]\d\d"):
        train(
            script, learning_rate=1e18, checkpoint_frequency=100, log_frequency=log_frequency, **select_fast_env(script)
        )
    assert load_tensors("run", "checkpoint.pt")["step"] == 200
    assert all(tensor.isfinite().all() for tensor in load_tensors("run").values())


INVALID_ARGUMENTS = [
    *[(double_dqn_atari, "env_id", name) for name in ("BreakotNoFrameskip-v4", "CartPole-v1", "ALE/Pong-v9", "a b")],
    *[(cartpole_ddqn, "env_id", name) for name in ("CartPol-v1", "absent_module:Mine-v0", "a:b:c")],
    *[(double_dqn_atari, "buffer_size", size) for size in (0, 9, 10**13)],
    *[(double_dqn_atari, name, 0) for name in ("batch_size", "train_frequency", "n_step", "tau")],
    *[
        (double_dqn_atari, name, -1)
        for name in ("num_envs", "seed", "learning_rate", "max_grad_norm", "total_timesteps")
    ],
    *[(double_dqn_atari, name, 1.5) for name in ("gamma", "end_e", "sticky_actions", "eval_epsilon")],
    (double_dqn_atari, "learning_rate", float("nan")),
    (double_dqn_atari, "learning_rate", float("inf")),
    (double_dqn_atari, "gradient_steps", 0),
    (double_dqn_atari, "loss", "l1"),
    (rainbow_atari, "v_min", 10),
    (rainbow_atari, "n_atoms", 1),
    (rainbow_atari, "n_atoms", 10**6),
    (cartpole_ddqn, "hidden_sizes", (10**6, 10**6)),
    (double_dqn_atari, "batch_size", 10**8),
    (double_dqn_atari, "total_timesteps", 2**70),
    (double_dqn_atari, "eval_only", True),
    (double_dqn_atari, "exp_name", "../elsewhere"),
    (dueling, "prioritized_replay_beta", 2),
    (cartpole_ddqn, "hidden_sizes", (8, 0)),
    (cartpole_ddqn, "action_bins", 1),
    *[(maddpg_per, "env_id", name) for name in ("simple_spread_v3", "mpe/absent_v1", "CartPole-v1", "json", "")],
    *[(maddpg_per, name, -1) for name in ("noise_sigma", "noise_theta", "tau", "actor_learning_rate", "buffer_size")],
    *[
        pytest.param(ddqn_vizdoom, *case, marks=posix_only)
        for case in [
            *[("env_id", name) for name in ("VizdoomBasik-v1", "CartPole-v1", "VizdoomBasic-MultiBinary-v1")],
            ("env_id", "VizdoomDoomE1M1-S1-v0"),  # needs the commercial game
            ("temperature", 0),
            ("num_envs", 65),
        ]
    ],
]


@pytest.mark.parametrize(("script", "name", "value"), INVALID_ARGUMENTS, ids=get_test_id)
def test_invalid_argument_is_rejected(script, name, value):
    with pytest.raises((script.RunError, ValidationError), match=f"^.*--{name.replace('_', '-')}\\b.*$|\n{name}\\b"):
        train(script, **{name: value})
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("flag", "extra"), [("track", "track"), ("capture_video", "video")])
def test_missing_extra_is_named(flag, extra, monkeypatch):
    monkeypatch.setattr(double_dqn_atari.metadata, "version", Mock(side_effect=PackageNotFoundError(flag)))
    with raises_run_error(f"requires the `{extra}` extra"):
        train(double_dqn_atari, **{flag: True})
    assert not list(Path().iterdir())


def test_cartpole_is_learned():
    full_size = {"hidden_sizes": (64, 64), "batch_size": 128, "buffer_size": 10_000}
    assert (
        read_evaluation(train(cartpole_ddqn, total_timesteps=8000, **full_size))["mean_return"] > 150
    )  # random policy: 22
