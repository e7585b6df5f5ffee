"""The scripts on envs that a user brings."""

import json
from itertools import count
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from documents import read_python_blocks
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box, Dict, Discrete, Sequence, Tuple
from helpers import (
    BREAKOUT,
    DOOM,
    SmallNetwork,
    are_weights_equal,
    cartpole_ddqn,
    get_test_id,
    import_patched_script,
    load_tensors,
    posix_only,
    raises_run_error,
    read_config,
    read_evaluation,
    read_scalars,
    train,
)
from helpers import double_dqn_atari as script
from processes import build_command, run_command
from toy_envs import CounterEnv

from dqn_replay import ReplayBuffer

pytestmark = pytest.mark.usefixtures("small_networks")
SHORT = {"learning_starts": 52, "total_timesteps": 60}


@pytest.fixture
def register_env(monkeypatch, request):
    def register_env(entry_point, max_episode_steps=None, **kwargs):
        name = f"Mine{abs(hash((request.node.name, str(kwargs))))}-v0"  # the scripts cache each id
        spec = gym.envs.registration.EnvSpec(name, entry_point, max_episode_steps=max_episode_steps, kwargs=kwargs)
        monkeypatch.setitem(gym.registry, name, spec)
        return name

    return register_env


@pytest.mark.parametrize(
    "image",
    [
        {},
        {"shape": (9, 9)},
        {"shape": (3, 100, 90)},
        {"shape": (9, 9, 1), "high": 1, "dtype": np.float32},
        {"shape": (9, 9, 4)},
    ],
)
def test_images_become_grayscale_stacks(image, register_env):
    directory = train(script, env_id=register_env(CounterEnv, 3, **image), gamma=0.5, **SHORT)
    batch = ReplayBuffer.load(directory / "checkpoint-60.replay").sample(300)
    assert batch.obs.shape[1:] == (4, 84, 84) and set(batch.returns) == {2, 3, 4}
    assert {tuple(stack) for stack in batch.next_obs.mean((2, 3))} == {
        (0, 0, 10, 20),
        (0, 10, 20, 30),
        (10, 20, 30, 40),
    }
    assert np.array_equal(batch.discounts, np.where(batch.actions == 2, 0, 0.5))  # the time limit bootstraps
    assert {length for _, length in read_scalars(directory)["charts/episodic_length"]} == {1, 2, 3}


def test_image_env_evaluation_video_and_resume(register_env):
    changes = SHORT | {"env_id": register_env(CounterEnv, 5), "eval_epsilon": 1, "eval_episodes": 1}
    train(script, **changes)
    report = read_evaluation(train(script, capture_video=True, **changes | {"total_timesteps": 68}))
    assert load_tensors("run", "checkpoint.pt")["optimizer"][0]["step"] == 4
    with imageio.get_reader("run/video.mp4") as video:
        steps = video.count_frames()
        assert video.get_meta_data()["fps"] == 5 and 2 * steps <= report["returns"][0] <= 3 * steps + 1


def test_sticky_actions_apply_to_own_env():
    env = script.make_env(script.Args(env_id="toy_envs:Counter-v0", sticky_actions=0.25))
    rewards = []
    for seed in range(300):
        env.reset(seed=seed)
        env.step(0)
        rewards.append(env.step(1)[1])
    assert rewards.count(2) / 300 == pytest.approx(0.25, abs=0.07)  # the first action's reward


def test_atari_mode_is_honored(register_env):
    env_id = register_env("ale_py.env:AtariEnv", game="pong", full_action_space=True, mode=1, difficulty=3)
    game = script.make_vector_env(script.Args(env_id=env_id), 1).envs[0].unwrapped
    assert (game._game_mode, game._game_difficulty) == (1, 3)
    directory = train(script, env_id=env_id, capture_video=True, **SHORT)
    assert (
        load_tensors(directory)["actions.bias"].shape == (18,)
        and read_evaluation(directory)["protocol"]["sticky_actions"] == 0.25
    )
    with imageio.get_reader("run/video.mp4") as video:
        assert (video.count_frames(), video.get_meta_data()["fps"]) == (25, 15)


def test_atari_time_limit_is_honored(register_env):
    env_id = register_env("ale_py.env:AtariEnv", max_episode_steps=50, game="pong", frameskip=4)
    frames = {
        length
        for _, length in read_scalars(train(script, env_id=env_id, total_timesteps=110))["charts/episodic_length"]
    }
    assert frames == {200}


def test_native_vector_env_is_preferred(register_env):
    for env_id, actions in (
        ("ALE/Pong-v5", 6),
        (register_env("ale_py.env:AtariEnv", game="pong", full_action_space=True), 18),
    ):
        envs = script.make_vector_env(script.Args(env_id=env_id), 1)
        assert isinstance(envs, AtariVectorEnv) and envs.single_action_space.n == actions


def test_documented_wrapper():
    (line,) = (block for block in read_python_blocks("own-envs.md") if block.startswith("WRAPPERS"))
    wrapped = import_patched_script(script, ("\n\nclass AtariEnvs:", f"{line}\n\nclass AtariEnvs:"))
    wrapped.QNetwork = SmallNetwork
    batch = ReplayBuffer.load(train(wrapped, **BREAKOUT | SHORT) / "checkpoint-60.replay").sample(9)
    assert np.median(batch.next_obs[:, -1]) == 255  # Breakout's background is black


def test_binary_channels_become_intensities():
    directory = train(script, env_id="MinAtar/Breakout-v1", **SHORT)
    frames = ReplayBuffer.load(directory / "checkpoint-60.replay").sample(50).next_obs[:, -1, 4::9, 4::9]
    assert {0, 64, 128, 191, 255} <= set(np.unique(frames))


@pytest.mark.parametrize(
    ("env_id", "inputs"), [("FrozenLake-v1", 16), ("Blackjack-v1", 45), ("MinAtar/Breakout-v1", 400)]
)
def test_cartpole_script_flattens_observations(env_id, inputs):
    assert load_tensors(train(cartpole_ddqn, env_id=env_id))["network.0.weight"].shape == (8, inputs)


def make_constant_env(space, obs):
    return lambda: gym.wrappers.TransformObservation(CounterEnv(), lambda _: obs, space)


def test_nested_observations_are_concatenated(register_env):
    space = Dict(position=Tuple([Discrete(3), Box(0, 9, (2,))]), turn=Discrete(2))
    env = cartpole_ddqn.make_env(
        cartpole_ddqn.Args(env_id=register_env(make_constant_env(space, {"position": (1, [7, 8]), "turn": 0})))
    )
    assert env.reset()[0].tolist() == [0, 1, 0, 7, 8, 1, 0]


def test_variable_size_observations_are_rejected(register_env):
    with raises_run_error("observation_space must have a fixed size"):
        train(cartpole_ddqn, env_id=register_env(make_constant_env(Sequence(Discrete(2)), ())))


@pytest.mark.parametrize(
    ("script", "original"),
    [
        (cartpole_ddqn, "CartPole-v1"),
        (script, "ale_py:ALE/Pong-v5"),
        pytest.param(DOOM[0], "vizdoom.gymnasium_wrapper:VizdoomBasic-v1", marks=posix_only),
    ],
    ids=get_test_id,
)
def test_env_id_imports_local_module(script, original):
    Path("my_envs.py").write_text(
        f"import gymnasium as gym\nspec = gym.make({original!r}).spec\n"
        "gym.register('Mine-v0', spec.entry_point, kwargs=spec.kwargs)\n"
    )
    run_command(build_command(script, env_id="my_envs:Mine-v0", run_dir=None, total_timesteps=2))
    (directory,) = Path("runs").glob("my_envs_Mine-v0__*")
    assert read_evaluation(directory)["protocol"]["env_id"] == "my_envs:Mine-v0"
    assert read_config(directory)["code"][0]["modules"] == ["my_envs.py"]
    assert (directory / "my_envs.py").read_bytes() == Path("my_envs.py").read_bytes()


def test_alpha_channel_is_ignored():
    env = script.wrap_grayscale(
        make_constant_env(Box(0, 255, (9, 9, 4), np.uint8), np.full((9, 9, 4), [0, 100, 0, 255]))()
    )
    assert set(env.reset()[0].ravel()) == {59}


@pytest.mark.parametrize(
    "image", [{"shape": (9, 9, 2)}, {"shape": (4, 9, 9)}, {"shape": (9, 9, 6), "high": 1, "dtype": float}]
)
def test_ambiguous_channels_are_rejected(image, register_env):
    with raises_run_error("channels must be grayscale, RGB"):
        train(script, env_id=register_env(CounterEnv, **image))


def test_clip_rewards_flag_and_stored_runs(register_env):
    def read_rewards(step, **changes):
        directory = train(script, env_id=register_env(CounterEnv), total_timesteps=step, **changes)
        replay = ReplayBuffer.load(directory / f"checkpoint-{step}.replay")
        return set(replay.get(replay.ids()).returns)

    assert read_rewards(30, clip_rewards=True) == {1}
    del (config := read_config())["args"]["clip_rewards"]  # as 0.2.0 wrote it
    Path("run/config.json").write_text(json.dumps(config))
    with raises_run_error("clip_rewards=True"):
        read_rewards(60, clip_rewards=False)
    assert read_rewards(60) == {1}


class RaggedInfoEnv(CounterEnv):
    def reset(self, seed=None, options=None):
        return super().reset(seed=seed)[0], {"objects": np.zeros(self.np_random.integers(9)), "lives": [3, 3]}

    def step(self, action):
        return *super().step(action)[:4], {"objects": np.zeros(self.np_random.integers(9)), "lives": [3, 2]}


def test_unbatchable_info_is_ignored(register_env):
    assert read_evaluation(train(script, env_id=register_env(RaggedInfoEnv), **SHORT))["step"] == 60


def make_tracked_env(open_envs, max_open=99, error=None):
    """Return an env class that lists its open instances. If given, `error` is raised in the 51st step."""
    step_count = count(1)

    class TrackedEnv(CounterEnv):
        def __init__(self, **options):
            super().__init__(shape=(4, 4), **options)
            if len(open_envs) == max_open:
                raise OSError("the simulator is in use")
            open_envs.add(self)

        def step(self, action):
            if next(step_count) == 51 and error:
                raise error
            return super().step(action)

        def close(self):
            open_envs.discard(self)

    return TrackedEnv


@pytest.mark.parametrize("script", [script, cartpole_ddqn], ids=get_test_id)
@pytest.mark.parametrize("error", [ZeroDivisionError(), BrokenPipeError()], ids=repr)
def test_env_exception_saves_and_propagates(script, error, register_env):
    changes = {"env_id": register_env(make_tracked_env(open_envs := set(), error=error), 5), "learning_starts": 40}
    with pytest.raises(type(error)) as raised:
        train(script, **changes)
    step = load_tensors("run", "checkpoint.pt")["step"]
    assert raised.value is error and 50 <= step < 90 and not open_envs
    assert read_evaluation(train(script, total_timesteps=step + 8, **changes))["step"] == step + 8


@pytest.mark.parametrize("script", [script, cartpole_ddqn], ids=get_test_id)
def test_every_env_is_closed(script, register_env):
    env_id = register_env(make_tracked_env(open_envs := set()), 5)
    directory = train(script, env_id=env_id, eval_frequency=56, eval_episodes=3, capture_video=True, **SHORT)
    assert len(read_scalars(directory)["eval/episodic_return"]) == 2 and not open_envs


def test_single_instance_env(register_env, capsys):
    env_id = register_env(make_tracked_env(set(), max_open=1), 5)
    report = read_evaluation(train(cartpole_ddqn, env_id=env_id, eval_frequency=50, eval_episodes=20, **SHORT))
    assert (report["step"], len(report["returns"])) == (60, 20)
    assert "Step 50: evaluation skipped" in capsys.readouterr().out


@pytest.mark.parametrize("length_after_resume", [3, 99])
@pytest.mark.parametrize("has_checksum", [True, False])
def test_resume_starts_new_episode_if_env_ignores_seed(length_after_resume, has_checksum, register_env):
    episode_indices, lengths = count(), [99]

    class UnseededEnv(gym.Env):
        observation_space, action_space = Box(0, 999, (2,)), Discrete(2)

        def reset(self, seed=None, options=None):
            self.obs = np.float32([next(episode_indices), 0])
            return self.obs, {}

        def step(self, action):
            assert self.obs[1] < lengths[-1], "step after the end"
            self.obs = self.obs + np.float32([0, 1])
            return self.obs, 1, self.obs[1] == lengths[-1], False, {}

    changes = {"env_id": register_env(UnseededEnv), "n_step": 1}
    state = load_tensors(train(cartpole_ddqn, total_timesteps=10, **changes), "checkpoint.pt")
    torch.save({name: state[name] for name in state if has_checksum or name != "episode_checksum"}, "run/checkpoint.pt")
    lengths.append(length_after_resume)
    replay = ReplayBuffer.load(train(cartpole_ddqn, total_timesteps=20, **changes) / "checkpoint-20.replay")
    batch = replay.get(replay.ids())
    assert (batch.next_obs - batch.obs)[:, 0].tolist() == [[0, 1]] * 20


@pytest.mark.parametrize("method", ["step", "reset"])
def test_resume_after_env_exception_is_exact(method, monkeypatch):
    expected = load_tensors(train(cartpole_ddqn, run_dir="uninterrupted", eval_frequency=0))
    original, call_indices = getattr(CartPoleEnv, method), count()

    def fail_once(*args, **options):
        if next(call_indices) == (250 if method == "step" else 9):
            raise BrokenPipeError
        return original(*args, **options)

    monkeypatch.setattr(CartPoleEnv, method, fail_once)
    with pytest.raises(BrokenPipeError):
        train(cartpole_ddqn, eval_frequency=0)
    assert 0 < load_tensors("run", "checkpoint.pt")["step"] < 300
    assert are_weights_equal(load_tensors(train(cartpole_ddqn, eval_frequency=0)), expected)


@pytest.mark.parametrize("script", [script, cartpole_ddqn], ids=get_test_id)
def test_exception_without_text_is_named(script, register_env):
    def make_broken_env():
        raise NotImplementedError

    with raises_run_error(r"--env-id .*: NotImplementedError\(\)$"):
        train(script, env_id=register_env(make_broken_env))


@pytest.mark.parametrize("script", [script, cartpole_ddqn], ids=get_test_id)
def test_env_that_does_not_render_is_rejected_before_training(script, register_env, monkeypatch):
    monkeypatch.setattr(CounterEnv, "render", lambda env: None)
    with raises_run_error("--capture-video requires render_mode"):
        train(script, env_id=register_env(CounterEnv), capture_video=True)
    assert not Path("run").exists()


def test_symbolic_grid_is_rejected(register_env):
    grid = np.full((7, 7, 3), [2, 5, 0], np.uint8)  # MiniGrid's (object, color, state) of a wall
    with raises_run_error(r"cartpole_ddqn\.py, .* RGBImgPartialObsWrapper"):
        train(script, env_id=register_env(make_constant_env(Box(0, 255, grid.shape, np.uint8), grid)))


class LivesEnv(CounterEnv):
    def __init__(self, lives):
        super().__init__()
        self.lives = lives

    def reset(self, seed=None, options=None):
        return super().reset(seed=seed)[0], {"lives": self.lives[0]}

    def step(self, action):
        image, *_ = super().step(2)
        return image, 0, False, False, {"lives": self.lives[self.time - 1]}


@pytest.mark.parametrize(
    ("lives", "expected"), [((2, 1, 1, 0, 0), [True, False, True, False]), ((2, None, 2, 1), [False, False, True])]
)
def test_every_lost_life_is_terminal(lives, expected, register_env):
    envs = script.AtariEnvs(script.Args(env_id=register_env(LivesEnv, lives=lives)), 1, np.random.default_rng(0))
    terminated = []
    for _ in expected:
        envs.send(np.zeros(1, int))
        envs.recv()
        terminated.append(envs.terminated.item())
    assert terminated == expected


def test_unbatchable_info_of_wrapper_is_ignored(register_env, monkeypatch):
    class RaggedInfoWrapper(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"objects": np.zeros(self.np_random.integers(9))}

    monkeypatch.setattr(script, "WRAPPERS", [RaggedInfoWrapper])
    assert read_evaluation(train(script, env_id=register_env(CounterEnv), **SHORT))["step"] == 60
