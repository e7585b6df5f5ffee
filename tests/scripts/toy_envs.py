"""Envs with known dynamics that start at once. Their ids are toy_envs:Drift-v0, and so on."""

from types import SimpleNamespace

import cv2
import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class DriftEnv(gym.Env):
    """A random image that each action shifts, with random rewards and endings. It has four actions, like Breakout."""

    observation_space = Box(0, 255, (6, 6), np.uint8)
    action_space = Discrete(4)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.image = self.np_random.integers(256, size=(6, 6), dtype=np.uint8)
        return self.image, {}

    def step(self, action):
        self.image = np.roll(self.image, action + 1)
        return self.image, float(self.np_random.integers(action + 1)), self.np_random.random() < 0.05, False, {}


class CounterEnv(gym.Env):
    """Its intensity counts the steps, and its reward is the action's value. Action 4 terminates."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    action_space = Discrete(3, start=2)

    def __init__(self, shape=(12, 20, 3), high=255, dtype=np.uint8, render_mode=None):
        self.observation_space = Box(0, high, shape, dtype)
        self.render_mode = render_mode

    def get_image(self):
        return (self.observation_space.high / 255 * 10 * self.time).round(6).astype(self.observation_space.dtype)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 1
        self.done = False
        return self.get_image(), {}

    def step(self, action):
        assert action in self.action_space and not self.done
        self.time += 1
        self.done = action == 4
        return self.get_image(), float(action), self.done, False, {}

    def render(self):
        return np.full((16, 32, 3), 10 * self.time, np.uint8)


class DelayedRewardEnv(gym.Env):
    """Two steps. The first action must name the bright half of the image, and the second step then pays 1.

    The second image shows whether it will. So with one-step returns, only bootstrapping teaches the first action.
    """

    observation_space = Box(0, 255, (2, 2), np.uint8)
    action_space = Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        self.is_correct = None
        return np.uint8(255) * (np.arange(2) == [[self.side]] * 2), {}

    def step(self, action):
        if self.is_correct is not None:
            return np.zeros((2, 2), np.uint8), float(self.is_correct), True, False, {}
        self.is_correct = action == self.side
        return np.full((2, 2), 255 * self.is_correct, np.uint8), 0.0, False, False, {}


class FakeGame:
    """Gives an env with grayscale images the interface of ViZDoom's."""

    def __init__(self, env):
        self.env = env
        timeout = 4 * (env.spec.max_episode_steps or 0)
        self.game = SimpleNamespace(get_episode_timeout=lambda: timeout, set_episode_timeout=lambda tics: None)

    def convert_image(self, image):
        return {"screen": cv2.resize(image, (160, 120), interpolation=cv2.INTER_NEAREST)[..., None]}

    def reset(self, seed):
        return self.convert_image(self.env.reset(seed=seed)[0]), {}

    def step(self, action):
        image, *rest = self.env.step(self.env.action_space.start + action)
        return self.convert_image(image), *rest


gym.register("Drift-v0", DriftEnv, disable_env_checker=True)
gym.register("Counter-v0", CounterEnv, max_episode_steps=3, kwargs={"shape": (2, 2)}, disable_env_checker=True)
gym.register("DelayedReward-v0", DelayedRewardEnv, disable_env_checker=True)
