"""Invalid arguments are rejected by name, before a run directory exists."""

from importlib.metadata import PackageNotFoundError
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import (
    cartpole_ddqn,
    ddqn_vizdoom,
    double_dqn_atari,
    get_test_id,
    maddpg_per,
    posix_only,
    rainbow_atari,
    raises_run_error,
    train,
)
from helpers import dueling_ddqn_per_atari as dueling
from pydantic import ValidationError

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
