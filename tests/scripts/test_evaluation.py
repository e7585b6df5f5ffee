"""Evaluation returns, value estimates, saved weights and video."""

import os
from pathlib import Path
from types import SimpleNamespace

import cv2
import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from documents import ROOT
from helpers import (
    BREAKOUT,
    are_weights_equal,
    cartpole_ddqn,
    ddqn_vizdoom,
    double_dqn_atari,
    get_test_id,
    load_tensors,
    maddpg_per,
    make_args,
    posix_only,
    raises_run_error,
    read_evaluation,
    read_evaluations,
    read_scalars,
    train,
)
from helpers import dueling_ddqn_per_atari as dueling
from processes import build_command, run_command

from dqn_replay import ReplayBuffer


def compute_mean_values(trajectories, gamma, max_steps):
    agent = SimpleNamespace(step=0, args=double_dqn_atari.Args(gamma=gamma))
    episodes = [[double_dqn_atari.EvalStep(*step) for step in trajectory] for trajectory in trajectories]
    report = double_dqn_atari.summarize_episodes(agent, [0], episodes, max_steps)
    return {name: value for name, value in report.items() if name.endswith("_value")}


def test_actual_value_stops_at_termination():
    trajectory = [(10, 1, False), (20, 2, True), (30, 4, False), (40, 8, True)]
    values = compute_mean_values([trajectory], 0.5, max_steps=100)
    assert values == {"predicted_value": 25, "actual_value": (2 + 2 + 8 + 8) / 4}


@pytest.mark.parametrize(("length", "ended", "max_steps"), [(8, False, 8), (8, False, 100), (8, True, 8), (5, True, 8)])
def test_states_near_time_limit_are_excluded(length, ended, max_steps):
    trajectory = [(t, 1, ended and t == length - 1) for t in range(length)]
    values = compute_mean_values([trajectory], 0.5, max_steps)  # 0.5 ** 7 is the first power under 1%
    assert values == {"predicted_value": 0.5, "actual_value": 2 - (0.5 ** (length - 1) + 0.5 ** (length - 2)) / 2}


def test_actual_value_is_unbiased_under_time_limit():
    """Each step has reward 1 and terminates with probability 0.002, so V = 1 / (1 - 0.99 * 0.998) = 83.5."""
    lengths = np.random.default_rng(0).geometric(0.002, 2000)
    trajectories = [[(0, 1, t == length - 1) for t in range(min(length, 500))] for length in lengths]
    assert compute_mean_values(trajectories, 0.99, 500)["actual_value"] == pytest.approx(83.5, abs=1.5)


def test_short_time_limit_gives_no_values():
    assert compute_mean_values([[(0, 1, False), (0, 1, True)]], 0.99, 75) == {}
    assert compute_mean_values([[(0, 1, True)], [(0, 1, False)]], 1, 1) == {}


def test_env_time_limit_is_used():
    changes = save_constant_model(cartpole_ddqn, [3.0, 7.0])
    assert "actual_value" not in read_evaluation(train(cartpole_ddqn, gamma=0.995, **changes))  # 0.995 ** 500 is 8%
    assert read_evaluation(train(cartpole_ddqn, run_dir="nearer", gamma=0.99, **changes))["predicted_value"] == 7


class Countdown(gym.Env):
    """Pays 1 a step, for 1 step or for 30."""

    observation_space, action_space = gym.spaces.Box(0, 30, (1,), np.float64), gym.spaces.Discrete(2, start=5)

    def reset(self, seed=None, options=None):
        self.remaining_steps = 30 if seed % 2 else 1
        return np.array([self.remaining_steps], float), {}

    def step(self, action):
        assert action in (5, 6)
        self.remaining_steps -= 1
        return np.array([self.remaining_steps], float), 1, self.remaining_steps == 0, False, {}


def save_constant_model(script, biases, **changes):
    weights = script.Agent(make_args(script, **changes)).q_network.state_dict()
    weights = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    weights[list(weights)[-1]] = torch.tensor(biases)
    torch.save(weights, "constant.pt")
    return {"load_model": "constant.pt", "eval_only": True, **changes}


def test_episodes_have_equal_weight(monkeypatch):
    monkeypatch.setitem(gym.registry, "Countdown-v0", gym.envs.registration.EnvSpec("Countdown-v0", Countdown))
    changes = save_constant_model(cartpole_ddqn, [3.0, 7.0], env_id="Countdown-v0", gamma=1, reward_scale=2)
    report = read_evaluation(train(cartpole_ddqn, eval_episodes=400, **changes))
    long = report["returns"].count(30)
    assert report["returns"].count(1) == 400 - long == pytest.approx(200, abs=30)
    assert report["predicted_value"] == 7
    assert report["actual_value"] == pytest.approx(2 * (465 * long + 400 - long) / sum(report["returns"]))


@pytest.mark.usefixtures("small_networks")
def test_endless_episode_is_truncated_and_counted():
    changes = save_constant_model(double_dqn_atari, [1.0, 0, 0], env_id="FreewayNoFrameskip-v4", gamma=0.5)
    report = read_evaluation(train(double_dqn_atari, eval_episodes=2, eval_epsilon=0, eval_max_frames=400, **changes))
    assert (report["returns"], report["episodes_cut_off"], report["predicted_value"]) == ([0, 0], 2, 1)
    assert report["protocol"].items() >= {"max_frames": 400, "sticky_actions": 0, "fire_on_new_life": False}.items()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, 1_000_000), ({"total_timesteps": 340_000}, 100_000), ({"eval_frequency": 0}, 0), ({"eval_frequency": 7}, 7)],
)
def test_evaluation_frequency(changes, expected):
    assert double_dqn_atari.get_eval_frequency(double_dqn_atari.Args(**changes)) == expected


@pytest.mark.parametrize("script", [double_dqn_atari, dueling, cartpole_ddqn], ids=get_test_id)
@pytest.mark.usefixtures("small_networks")
def test_eval_only_repeats_final_evaluation(script):
    protocol = {"eval_episodes": 2, "eval_epsilon": 0.5, "learning_starts": 16, "total_timesteps": 24}
    protocol |= BREAKOUT if script is double_dqn_atari else {}
    trained = train(script, **protocol)
    evaluated = train(script, run_dir="evaluated", load_model="run/model.pt", eval_only=True, **protocol)
    assert read_evaluation(evaluated) == read_evaluation(trained) | {"step": 0}
    assert not list(evaluated.glob("checkpoint*"))


@pytest.mark.parametrize(("epsilon", "expected"), [(0, {4}), (1, {4, 6, 7, 8, 9, 10})])
def test_cartpole_evaluation_uses_epsilon(epsilon, expected):
    changes = save_constant_model(cartpole_ddqn, [0.0, 0, 1], env_id="toy_envs:Counter-v0", eval_episodes=200)
    assert set(read_evaluation(train(cartpole_ddqn, eval_epsilon=epsilon, **changes))["returns"]) == expected


@pytest.mark.parametrize("script", [cartpole_ddqn, maddpg_per, ddqn_vizdoom], ids=get_test_id)
@pytest.mark.usefixtures("small_networks", "fake_games")
def test_periodic_evaluation_has_tenth_of_episodes(script):
    changes = {"learning_starts": 4, "total_timesteps": 10, "eval_frequency": 8, "eval_episodes": 11}
    reports = read_evaluations(train(script, eval_max_steps=2, **changes))
    assert [len(report["returns"]) for report in reports] == [2, 11]


@pytest.mark.usefixtures("small_networks", "fake_games")
def test_doom_scales_actual_value_and_not_return():
    changes = save_constant_model(ddqn_vizdoom, [0.0, 0, 7], env_id="toy_envs:Counter-v0", gamma=0.1, reward_scale=0.5)
    report = read_evaluation(train(ddqn_vizdoom, **changes))
    assert (report["mean_return"], report["actual_value"], report["predicted_value"]) == (4, 2, 7)


def test_load_model_initializes_both_networks():
    weights = load_tensors(train(cartpole_ddqn))
    state = load_tensors(
        train(cartpole_ddqn, run_dir="next", load_model="run/model.pt", total_timesteps=9), "checkpoint.pt"
    )
    assert are_weights_equal(state["q_network"], weights) and are_weights_equal(state["target_network"], weights)
    os.remove("run/model.pt")
    assert read_evaluation(train(cartpole_ddqn, run_dir="next", load_model="run/model.pt"))["step"] == 300


class PickleProbe:
    pass


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"network.0.weight": torch.zeros(3)}, "cannot load model.pt: .*size mismatch"),
        ({"x": PickleProbe()}, "cannot load model.pt: .*PickleProbe"),
    ],
)
def test_invalid_model_is_rejected(content, message):
    torch.save(content, "model.pt")
    with raises_run_error(message):
        train(cartpole_ddqn, load_model="model.pt")
    assert not Path("run").exists()


def test_shipped_agents():
    pong = {"env_id": "PongNoFrameskip-v4", "eval_max_frames": 2400, "load_model": str(ROOT / "agents/pong.pt")}
    report = read_evaluation(train(dueling, eval_only=True, eval_epsilon=0, eval_episodes=6, **pong))
    assert report["mean_return"] > 0  # in the first 40 seconds, in which a random policy loses about 13 points
    cartpole = {"hidden_sizes": (64, 64), "eval_episodes": 5, "load_model": str(ROOT / "agents/cartpole.pt")}
    assert read_evaluation(train(cartpole_ddqn, run_dir="pole", eval_only=True, **cartpole))["mean_return"] > 475


def read_video(directory):
    with imageio.get_reader(directory / "video.mp4") as reader:
        return np.array(list(reader.iter_data())), reader.get_meta_data()["fps"]


@pytest.mark.usefixtures("small_networks")
def test_video_shows_episode_in_color(monkeypatch):
    changes = {"env_id": "ALE/Breakout-v5", "eval_max_frames": 9000, "eval_epsilon": 1, "eval_episodes": 2}
    instances, close = [], double_dqn_atari.AtariEnvs.close
    monkeypatch.setattr(double_dqn_atari.AtariEnvs, "close", lambda envs: instances.append(envs) or close(envs))
    directory = train(double_dqn_atari, run_dir="-a: 100% é", capture_video=True, total_timesteps=2, **changes)
    frames, fps = read_video(directory)
    assert (frames.shape[1:], fps) == ((210, 160, 3), 15)
    assert instances[-1].lengths.item() - 4 * len(frames) in range(-3, 31)  # the no-ops are not shown
    assert np.ptp(frames[0].astype(int), axis=-1).max() > 100
    last_frame = cv2.resize(cv2.cvtColor(frames[-2], cv2.COLOR_RGB2GRAY), (84, 84), interpolation=cv2.INTER_AREA)
    assert np.abs(last_frame.astype(int) - instances[-1].obs[0, -2]).max() < 40  # the same bricks and paddle position


@pytest.mark.usefixtures("small_networks")
def test_video_has_native_size():
    assert read_video(train(double_dqn_atari, env_id="ALE/AirRaid-v5", total_timesteps=2, capture_video=True))[0].shape[
        1:
    ] == (250, 160, 3)


@posix_only
def test_encoder_failure_keeps_evaluation(monkeypatch):
    with monkeypatch.context() as patch, raises_run_error("the evaluation is saved"):
        patch.setenv("IMAGEIO_FFMPEG_EXE", "no-such-encoder")
        train(cartpole_ddqn, capture_video=True)
    report = read_evaluation("run")
    assert report["step"] == 300 and not Path("run/video.mp4").exists()
    assert len(read_video(train(cartpole_ddqn, capture_video=True))[0]) == report["returns"][0]


@pytest.mark.parametrize(("steps", "is_marked"), [(200, True), (201, True), (202, False)])
def test_warm_up_evaluation_is_marked(steps, is_marked, capsys):
    train(cartpole_ddqn, total_timesteps=steps)
    assert ("during the warm-up" in capsys.readouterr().out) == is_marked


def test_corrupt_model_is_rejected():
    data = bytearray((ROOT / "agents/pong.pt").read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4096] = bytes(4096)
    Path("zeroed.pt").write_bytes(data)
    torch.save({name: weight * np.nan for name, weight in load_tensors(ROOT / "agents", "pong.pt").items()}, "nan.pt")
    for name, message in ("zeroed.pt", "cannot load zeroed.pt: CRC mismatch"), ("nan.pt", "are not finite"):
        with raises_run_error(message):
            train(dueling, env_id="PongNoFrameskip-v4", load_model=name, eval_only=True)


def test_cartpole_video_has_frame_per_step():
    directory = train(cartpole_ddqn, capture_video=True)
    frames, fps = read_video(directory)
    assert (len(frames), fps) == (read_evaluation(directory)["returns"][0], 50)


def test_wandb_logs_each_point_once(tmp_path):
    directories = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CONFIG", "CACHE", "DATA")}
    offline = directories | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    changes = {"run_dir": None, "track": True, "wandb_project_name": "my-project", "log_frequency": 6}
    run_command(build_command(cartpole_ddqn, **changes), **offline)
    (log,) = (path.read_bytes() for path in Path("wandb").glob("offline-run-*/*.wandb"))
    assert all(text in log for text in (b"my-project", b"learning_starts", b"losses/td_loss"))
    assert log.count(b"charts/epsilon") == pytest.approx(2 * 50, abs=2)  # a history and a summary record, in blocks
    (event_file,) = Path("runs").rglob("*tfevents*")
    assert len(read_scalars(event_file.parent)["charts/epsilon"]) == 50


@pytest.mark.parametrize("script", [double_dqn_atari, cartpole_ddqn], ids=get_test_id)
@pytest.mark.usefixtures("small_networks")
def test_warm_up_uses_loaded_policy(script):
    changes = save_constant_model(script, [0.0, 0, 1, 0] if script is double_dqn_atari else [0.0, 1])
    changes |= {"eval_only": False, "start_e": 0, "end_e": 0, "total_timesteps": 60}
    replay = ReplayBuffer.load(train(script, **changes) / "checkpoint-60.replay")
    assert np.mean(replay.get(replay.ids()).actions == (2 if script is double_dqn_atari else 1)) > 0.9


@pytest.mark.usefixtures("small_networks")
def test_same_weights_give_same_evaluation():
    changes = {"learning_starts": 0, "train_frequency": 99, "eval_epsilon": 0.5, "gamma": 0.1}
    changes |= BREAKOUT
    logged = read_scalars(train(double_dqn_atari, total_timesteps=30, eval_frequency=10, sticky_actions=0.5, **changes))
    (value,) = {value for _, value in logged["eval/predicted_value"]}
    assert len(logged["eval/predicted_value"]) == 3 and value != 0
