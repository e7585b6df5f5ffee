"""The drop-in buffer, compared with Stable-Baselines3's own buffer on the same transitions."""

import pickle
import runpy
import sys
from functools import partial

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import atari_wrappers, buffers
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from dqn_extras import sb3_replay
from dqn_extras.sb3_replay import ReplayBuffer

gym.register_envs(ale_py)
SMALL = {"device": "cpu", "seed": 1, "batch_size": 8}


class CheckedSb3Buffer(ReplayBuffer):
    """Forwards each add to a Stable-Baselines3 buffer, which is large enough never to evict."""

    def __init__(self, buffer_size, *spaces, n_envs=1, n_steps=1, gamma=None, frame_stack=None, **options):
        super().__init__(
            buffer_size, *spaces, n_envs=n_envs, n_steps=n_steps, gamma=gamma, frame_stack=frame_stack, **options
        )
        buffer_class = (
            partial(buffers.NStepReplayBuffer, n_steps=n_steps, gamma=gamma) if n_steps > 1 else buffers.ReplayBuffer
        )
        self.sb3_buffer = buffer_class(1000, *spaces, n_envs=n_envs, **options | {"optimize_memory_usage": False})

    def add(self, *step):
        super().add(*step)
        self.sb3_buffer.add(*step)

    def check(self, env=None):
        ids = self.ids()
        steps, envs = np.divmod(ids - self.n_envs, self.n_envs)
        expected_steps = range(max(self.sb3_buffer.pos - self.buffer_size, 0), self.sb3_buffer.pos - self.n_steps + 1)
        assert np.isin(steps, expected_steps).sum() == len(expected_steps) * self.n_envs > 0
        assert steps.min() > expected_steps.start - self.frame_stack
        recent = steps >= expected_steps.start
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(np.random, "randint", lambda *args, **kwargs: envs)  # it samples each env index
            expected = self.sb3_buffer._get_samples(steps, env)
            patch.setattr(np.random, "randint", lambda *args, **kwargs: envs[recent])
            by_index = self._get_samples(steps[recent] % self.buffer_size, env)
        by_id = self.get(ids, env)
        assert torch.equal(by_index.next_observations, by_id.next_observations[recent])
        for name, actual, expected_value in zip(expected._fields, by_id, expected, strict=True):
            if expected_value is None:
                assert actual is None
            elif self.n_steps > 1 and name in ("rewards", "discounts"):
                torch.testing.assert_close(actual, expected_value)
            else:
                assert (actual.dtype, actual.shape) == (expected_value.dtype, expected_value.shape), name
                assert actual.numpy().tobytes() == expected_value.numpy().tobytes(), name
        return expected


@pytest.mark.parametrize(("n_envs", "n_steps"), [(1, 1), (3, 3)])
def test_sb3_breakout_with_life_loss_and_truncation(n_envs, n_steps):
    envs = make_atari_env("BreakoutNoFrameskip-v4", n_envs, seed=1, env_kwargs={"max_num_frames_per_episode": 400})
    options = {"replay_buffer_class": CheckedSb3Buffer, "replay_buffer_kwargs": {"n_steps": n_steps, "gamma": 0.9}}
    model = DQN("CnnPolicy", VecFrameStack(envs, 4), buffer_size=400, learning_starts=490, **options, **SMALL)
    replay = model.learn(500).replay_buffer
    assert replay.check().dones.sum() > 5
    assert replay.sb3_buffer.timeouts.sum() >= 3
    assert replay.replay.nbytes < 600 * 400 + 50_000 * n_envs


def test_breakout_with_cleanrl_wrappers():
    """Its stacks are padded with repeats, and a terminal transition's next_obs is the start of the next life."""

    def make_env():
        env = atari_wrappers.AtariWrapper(gym.make("BreakoutNoFrameskip-v4", max_num_frames_per_episode=400))
        return gym.wrappers.FrameStackObservation(gym.wrappers.ReshapeObservation(env, (84, 84)), 4)

    envs = gym.vector.SyncVectorEnv([make_env], autoreset_mode="SameStep")
    options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    replay = CheckedSb3Buffer(
        300, envs.single_observation_space, envs.single_action_space, torch.device("cpu"), **options
    )
    envs.action_space.seed(1)
    obs, _ = envs.reset(seed=1)
    time_limits = 0
    for _ in range(400):
        next_obs, rewards, terminated, truncated, infos = envs.step(actions := envs.action_space.sample())
        replay.add(obs, infos["final_obs"][0][None] if truncated[0] else next_obs, actions, rewards, terminated, infos)
        obs = next_obs
        time_limits += truncated[0]
    assert replay.check().dones.sum() > 5
    assert time_limits >= 3
    assert replay.replay.nbytes < 600 * 300 + 50_000


@pytest.mark.parametrize("n_steps", [1, 4])
@pytest.mark.parametrize(
    ("observation_space", "action_space", "frame_stack"),
    [
        (Box(0, 255, (4, 6, 6), np.uint8), Discrete(3), 4),
        (Box(0, 255, (6, 8, 8), np.uint8), MultiBinary(3), 2),
        (Box(0, 255, (8, 8, 4), np.uint8), MultiDiscrete([2, 9]), 1),
        (Box(0, 1, (2, 5, 5, 3), bool), Box(-1, 1, (2, 2)), 2),
        (Box(-np.inf, np.inf, (5,), np.float64), Box(-1, 1, (1,), np.float64), 1),
        (Box(-9, 9, (2, 3), np.float16), Box(-9, 9, (2,), np.int16), 1),
        (Discrete(2), Discrete(2), 1),
        (MultiDiscrete([3, 4]), Discrete(2), 1),
        (MultiBinary(5), Discrete(2), 1),
    ],
)
def test_any_space_and_non_overlapping_stacks(observation_space, action_space, frame_stack, n_steps):
    def sample_per_env(space):
        return np.stack([space.sample(), space.sample()])

    observation_space.seed(0)
    action_space.seed(0)
    rng = np.random.default_rng(0)
    replay = CheckedSb3Buffer(60, observation_space, action_space, "cpu", n_envs=2, n_steps=n_steps, gamma=0.5)
    obs = sample_per_env(observation_space)
    for _ in range(100):
        next_obs = sample_per_env(observation_space)
        done = rng.random(2) < 0.2
        infos = [{"TimeLimit.truncated": ended and rng.random() < 0.5} for ended in done]
        replay.add(obs, next_obs, sample_per_env(action_space), rng.normal(size=2), done, infos)
        obs = next_obs.copy()
        obs[done] = sample_per_env(observation_space)[done]
    replay.check()
    assert (replay.frame_stack, replay.size(), replay.pos, replay.full) == (frame_stack, 30, 10, True)
    replay.reset()
    assert (replay.size(), len(replay.ids())) == (0, 0)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_sac_with_normalized_and_stacked_vectors(n_steps):
    envs = make_vec_env("Pendulum-v1", 2, seed=1, env_kwargs={"max_episode_steps": 30})
    envs = VecNormalize(VecFrameStack(envs, 2), clip_reward=0.2)
    options = {"n_steps": n_steps, "gamma": 0.9, "frame_stack": 2}
    model = SAC(
        "MlpPolicy",
        envs,
        learning_starts=190,
        replay_buffer_class=CheckedSb3Buffer,
        replay_buffer_kwargs=options,
        **SMALL,
    )
    assert model.learn(200).replay_buffer.check(envs).dones.sum() == 0


def test_sampling_is_uniform_and_seeded_by_model():
    def sample_observations(seed):
        model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer, **SMALL | {"seed": seed})
        return model.learn(40).replay_buffer.sample(40_000).observations.numpy()

    counts = np.unique(sample_observations(1), axis=0, return_counts=True)[1]
    assert counts == pytest.approx([1000] * 40, abs=130)
    assert np.array_equal(sample_observations(1), sample_observations(1))
    assert not np.array_equal(counts, np.unique(sample_observations(2), axis=0, return_counts=True)[1])


def test_sample_before_any_return_is_complete():
    replay = ReplayBuffer(100, Discrete(9), Discrete(2), n_steps=3, gamma=0.5)
    with pytest.raises(ValueError, match="empty"):
        replay.sample(1)
    for t in 1, 2:
        replay.add(np.array([t]), np.array([t + 1]), np.array([0]), np.array([t]), np.array([False]), [{}])
    transitions = {tuple(row) for row in torch.cat(replay.sample(50), 1).tolist()}
    assert transitions == {(1, 0, 3, 0, 2, 0.25), (2, 0, 3, 0, 2, 0.5)}
    assert len(replay.ids()) == 0


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_saved_model_resumes_with_saved_buffer():
    options = {"optimize_memory_usage": True, "replay_buffer_class": CheckedSb3Buffer}
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=150, **options, **SMALL).learn(120)
    model.save("model")
    model.save_replay_buffer("replay")
    loaded = DQN.load("model", gym.make("CartPole-v1"))
    loaded.load_replay_buffer("replay")
    assert torch.equal(loaded.replay_buffer.sample(9).observations, model.replay_buffer.sample(9).observations)
    assert len(loaded.learn(80).replay_buffer.check().dones) == 150


def add_counter_steps(replay, values):
    """For one env: the observation `value` leads to `value + 1`, with a reward of 1."""
    for value in values:
        replay.add(np.array([value]), np.array([value + 1]), np.array([0]), np.array([1]), np.array([False]), [{}])
    return replay


def sample_values(replay, field="observations"):
    return set(getattr(replay.sample(300), field).flatten().tolist())


class ScaledRewardBuffer(ReplayBuffer):
    def _get_samples(self, batch_inds, env=None):
        samples = super()._get_samples(batch_inds, env)
        return samples._replace(rewards=100 * samples.rewards)


@pytest.mark.parametrize(
    ("n_steps", "step_count", "observations", "rewards"),
    [(1, 3, {0, 1, 2}, {100}), (1, 7, {2, 3, 4, 5, 6}, {100}), (2, 7, {2, 3, 4, 5}, {150}), (3, 2, {0, 1}, {100, 150})],
)
def test_sample_calls_overridden_get_samples(n_steps, step_count, observations, rewards):
    replay = ScaledRewardBuffer(5, Discrete(99), Discrete(2), n_steps=n_steps, gamma=0.5)
    add_counter_steps(replay, range(step_count))
    assert sample_values(replay) == observations
    assert sample_values(replay, "rewards") == rewards


def test_sample_calls_overridden_conversion_methods():
    class ConvertingBuffer(ReplayBuffer):
        def _normalize_obs(self, obs, env=None):
            return -obs

        def _normalize_reward(self, reward, env=None):
            return reward + 1

        def to_torch(self, array, copy=True):
            return super().to_torch(array, copy).double()

    replay = add_counter_steps(ConvertingBuffer(5, Discrete(9), Discrete(2), n_steps=3, gamma=0.5), [4])
    samples = replay.sample(1)
    assert [field.item() for field in samples] == [-4, 0, -5, 0, 2, 0.5]
    assert {field.dtype for field in samples} == {torch.float64}


def test_assigned_n_steps_and_gamma_take_effect():
    replay = add_counter_steps(ReplayBuffer(9, Discrete(9), Discrete(2), n_steps=3, gamma=0.5), range(3))
    replay.n_steps, replay.gamma = 2, 0.25
    assert [field.item() for field in replay.sample(1)] == [0, 0, 2, 0, 1.25, 0.0625]


@pytest.mark.parametrize("step_count", [3, 5, 7])
def test_zeroing_pos_and_full_empties_buffer(step_count):
    replay = add_counter_steps(ReplayBuffer(5, Discrete(99), Discrete(2)), range(step_count))
    replay.pos = 0
    replay.full = False
    add_counter_steps(replay, [50])
    assert (replay.size(), sample_values(replay)) == (1, {50})


@pytest.mark.parametrize(("name", "value"), [("pos", 1), ("pos", 0), ("full", False)])
def test_other_cursor_assignment_raises_and_preserves_data(name, value):
    replay = add_counter_steps(ReplayBuffer(5, Discrete(99), Discrete(2)), range(7))
    setattr(replay, name, value)
    with pytest.raises(NotImplementedError, match="`pos` and `full` can only be set to 0 and False"):
        replay.sample(1)
    replay.pos, replay.full = 2, True
    assert sample_values(replay) == {2, 3, 4, 5, 6}


@pytest.mark.parametrize("step_count", [0, 2, 7])
def test_pickle_without_step_count_loads(step_count):
    replay = add_counter_steps(ReplayBuffer(5, Discrete(99), Discrete(2), n_steps=3, gamma=0.5), range(step_count))
    del replay.step_count
    loaded = pickle.loads(pickle.dumps(replay))
    assert (loaded.step_count, loaded.size()) == (step_count, min(step_count, 5))


def test_import_without_stable_baselines3(monkeypatch):
    monkeypatch.setitem(sys.modules, "stable_baselines3.common.buffers", None)
    replay = runpy.run_path(sb3_replay.__file__)["ReplayBuffer"](10, Discrete(9), Discrete(2))
    assert not isinstance(replay, buffers.ReplayBuffer)
    replay.add(np.array([4]), np.array([5]), np.array([1]), np.array([0.5]), np.array([True]), [{}])
    assert [column.item() for column in replay.sample(1)[:5]] == [4, 1, 5, 1, 0.5]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("observation_space", Dict(x=Discrete(2)), "observation_space must be one of Box, .* got Dict"),
        ("action_space", Tuple([Discrete(2)]), "action_space must be one of Box, .* got Tuple"),
        ("buffer_size", 1e6, "buffer_size must be a positive integer"),
        ("n_envs", 0, "n_envs must be a positive integer"),
        ("n_steps", 3, "gamma must be given with n_steps"),
        ("frame_stack", 3, r"frame_stack must divide the first axis of \(4,\)"),
    ],
)
def test_unsupported_argument_is_named(name, value, message):
    settings = {"buffer_size": 10, "observation_space": Box(0, 1, (4,)), "action_space": Discrete(2)}
    with pytest.raises((NotImplementedError, ValueError), match=message):
        ReplayBuffer(**settings | {name: value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda replay, obs: replay.add(obs.transpose(0, 2, 1), obs, [0], [0], [False], [{}]), "^obs must have shape"),
        (lambda replay, obs: replay.add(obs, obs, [0], [np.nan], [False], [{}]), "^rewards must be finite"),
        (lambda replay, obs: replay.add(obs, obs, [0], [0], [False], {}), "^infos must be a list"),
        (lambda replay, obs: replay.observations[0], "has no `observations` array"),
        (lambda replay, obs: np.sum(replay.dones), "has no `dones` array"),
        (lambda replay, obs: replay._get_samples([0]), r"batch_inds must be in \[0, 0\)"),
        (lambda replay, obs: setattr(replay, "rewards", obs), "has no `rewards` array"),
    ],
)
def test_unsupported_call_is_named(call, message):
    replay = ReplayBuffer(10, Box(0, 1, (2, 3)), Discrete(2))
    with pytest.raises((IndexError, NotImplementedError, TypeError, ValueError), match=message):
        call(replay, np.zeros((1, 2, 3)))
    assert replay.size() == len(replay.ids()) == 0
