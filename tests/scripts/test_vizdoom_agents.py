"""The ViZDoom agents' policies, networks and targets, against known values."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import DOOM, get_test_id, make_args

from dqn_extras import ddqn_vizdoom as ddqn
from dqn_extras import macro_ddqn_vizdoom as macro
from dqn_replay import Batch, ReplayBuffer

pytestmark = pytest.mark.usefixtures("fake_games")


class StubEnv:
    def __init__(self, obs, done=False):
        self.obs, self.done, self.actions = obs, done, [0]


def make_agent(script, **changes):
    return script.Agent(make_args(script, **changes))


def get_probabilities(q_values, usual_minimum=0.0, **changes):
    """Return the probabilities that the policy passes to its generator."""
    rng = SimpleNamespace(choice=lambda _, p: p)
    agent = SimpleNamespace(args=ddqn.Args(**changes), rng=rng, usual_minimum=usual_minimum)
    return ddqn.sample_exploration_actions(agent, np.array([q_values], float))[0]


@pytest.mark.parametrize(
    ("q_values", "expected"),
    [([0, 5 * np.log(3)], [0.25, 0.75]), ([7, 7, 7, 7], [0.25] * 4), ([1e6, 1e6, -1e6], [0.5, 0.5, 0])],
)
def test_softmax(q_values, expected):
    assert get_probabilities(q_values, exploration="softmax", reward_scale=0.5) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("q_values", "minimum", "expected"),
    [
        ([1, 2, 5], 0, [1 / 8, 2 / 8, 5 / 8]),
        ([-3, -2, 1], 0, [0, 0.2, 0.8]),
        ([-3, -2, 1], -4, [1 / 8, 2 / 8, 5 / 8]),
        ([-3, -3], 0, [0.5, 0.5]),
        ([2, 2], 2, [0.5, 0.5]),
        ([2, 2], 1, [0.5, 0.5]),
    ],
)
def test_shifted_multinomial(q_values, minimum, expected):
    previous_minimum = (minimum - 0.05 * min(q_values)) / 0.95
    assert get_probabilities(q_values, previous_minimum, exploration="shifted-multinomial") == pytest.approx(expected)


def test_minimum_is_updated_per_decision():
    args = ddqn.Args(exploration="shifted-multinomial")
    agent = SimpleNamespace(args=args, rng=np.random.default_rng(0), usual_minimum=0.0)
    ddqn.sample_exploration_actions(agent, np.float32([[20, 30], [50, 41]]))
    assert agent.usual_minimum == pytest.approx(0.95 * 1 + 0.05 * 41)


@pytest.mark.parametrize("script", DOOM, ids=get_test_id)
def test_done_env_makes_no_decision(script):
    agent = make_agent(script, exploration="shifted-multinomial", learning_starts=0)
    actions = agent.select_actions([StubEnv(np.zeros((4, 60, 80), np.uint8), done=True)])
    assert (actions, agent.usual_minimum) == ([0], 0)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [0.1, 0.1, 0.8]),
        ({"exploration": "softmax", "reward_scale": 0.5, "temperature": 2 / np.log(2)}, [1 / 11, 2 / 11, 8 / 11]),
        ({"exploration": "shifted-multinomial"}, [0, 0.25, 0.75]),
    ],
)
def test_action_frequencies(changes, expected):
    agent = SimpleNamespace(args=ddqn.Args(**changes), rng=np.random.default_rng(0), usual_minimum=0.0)
    agent.get_epsilon = lambda: 0.3
    actions = ddqn.sample_exploration_actions(agent, np.float32([[-4, -3, -1]] * 2000))
    assert np.bincount(actions) / 2000 == pytest.approx(expected, abs=0.03)


def test_inception_max_pool():
    network, x, branch_inputs = ddqn.Inception(), torch.rand(2, 4, 60, 80), []
    network.after_max.register_forward_pre_hook(lambda _, inputs: branch_inputs.extend(inputs))
    network(x)
    assert torch.equal(branch_inputs[0], torch.nn.functional.max_pool2d(8 * (x - 0.25), 3, 1, 1))


def test_dueling_subtracts_mean_per_sample():
    network = ddqn.QNetwork(ddqn.Args(network="dueling"), 4)
    obs = torch.randint(256, (3, 4, 60, 80), dtype=torch.uint8)
    torch.testing.assert_close(network(obs).mean(1), network.value(network.hidden(obs / 255)[:, :256])[:, 0])


# ---- Macro-actions
def make_tabular_network(values_by_state, calls):
    def network(obs, actions):
        calls.append((obs.item(), actions[0].tolist()))
        return torch.tensor(values_by_state[obs.item()]).expand(1, actions.shape[1] + 1, -1)

    return network


@pytest.mark.parametrize(
    ("terminated", "double", "targets"),
    [(False, True, [4, 6, 8]), (False, False, [5, 8, 12]), (True, True, [3, 4, 4])],
)
def test_macro_td_loss(terminated, double, targets):
    """Rewards 1, 2 and 4 at gamma 0.5, in an episode shorter than n_step; then a value of 8 or 16."""
    replay = ReplayBuffer(9, (1,), n_step=5, gamma=0.5, alpha=1)
    for state, (action, reward) in enumerate([(0, 0), (1, 1), (2, 2), (3, 4), (0, 0)]):
        replay.add(np.uint8([[state]]), [action], [reward], [terminated and reward == 4], [reward == 0])
    replay.update_priorities([2, 3], [0, 0])
    calls = []
    agent = SimpleNamespace(args=macro.Args(double=double))
    agent.q_network = make_tabular_network({0: [9.0, 1, 1, 1], 3: [2.0, 1, 0, 0]}, calls)
    agent.target_network = make_tabular_network({3: [8.0, 16, 0, 0]}, [])
    outputs = macro.compute_td_loss(agent, Batch(*map(torch.from_numpy, replay.sample(1, sequences=True))))
    errors = np.array(targets) - 1
    assert [output.item() for output in outputs] == pytest.approx([np.mean(errors**2), 1, np.mean(errors)])
    assert calls[-1] == (0, [1, 2, 3, 0])  # each position gets the action before its own


def test_macro_network_is_causal_and_acting_matches_training():
    agent = make_agent(macro, precision="fp32")
    obs = np.random.default_rng(0).integers(256, size=(1, 4, 60, 80), dtype=np.uint8)
    first, second = (agent.q_network(torch.from_numpy(obs), torch.tensor([[3, a, 0, 0]]))[0] for a in (3, 2))
    assert torch.equal(first[:2], second[:2]) and (first[2:] != second[2:]).all()
    agent.q_network.code_gates.bias.data.fill_(1)  # so that the cell, and the value with it, grows at each position
    agent.q_network.value.weight.data.fill_(1)
    (sequence,) = macro.predict_action_sequences(agent, agent.q_network, obs, lambda q_values: np.array([3]))
    expected = agent.q_network(torch.from_numpy(obs), torch.tensor([[3, 3, 3, 3]]))[0].max(1).values.tolist()
    assert sequence == [(3, pytest.approx(value)) for value in expected]


def test_macro_lstm_equals_lstm_cell():
    network, cell = macro.QNetwork(macro.Args(), 4), torch.nn.LSTMCell(612, 512)
    weights = {"weight_ih": torch.cat([network.code_gates.weight, network.action_gates.weight], 1)}
    weights |= {"weight_hh": network.memory_gates.weight, "bias_ih": network.code_gates.bias}
    cell.load_state_dict(weights | {"bias_hh": torch.zeros(2048)})
    obs, state, expected = torch.randint(256, (2, 4, 60, 80), dtype=torch.uint8), (), None
    for actions in torch.tensor([[4, 4], [0, 3], [2, 1]]):
        q_values, state = network.decode_step(network.encode(obs), actions, state)
        expected = cell(torch.cat([network.hidden(obs / 255), network.embedding(actions)], 1), expected)
    torch.testing.assert_close(state, expected)
    torch.testing.assert_close(q_values.mean(1, keepdim=True), network.value(state[0]))


def test_macro_sequence_ends_where_max_q_falls_and_runs_open_loop():
    agent, encoded = make_agent(macro, learning_starts=0, start_e=0), []
    max_q = torch.tensor([[1.0, 2, 2, 1, 9], [5, 4, 9, 9, 9], [1, 2, 3, 4, 5]])  # by env and position

    def decode_step(env_indices, actions, position):
        position = position or 0
        return max_q[env_indices, position, None] - (torch.arange(4) != position % 4).float(), position + 1

    agent.q_network.encode = lambda obs: encoded.append(obs.tolist()) or obs
    agent.q_network.decode_step = decode_step
    envs = [StubEnv(index) for index in range(3)]
    actions = np.transpose([agent.select_actions(envs) for _ in range(4)])
    assert actions.tolist() == [[0, 1, 2, 0], [0, 0, 0, 0], [0, 1, 2, 3]]
    assert encoded == [[0, 1, 2], [1], [1], [0, 1]]
    envs[0].actions = []  # a new episode discards the previous one's sequence
    assert agent.select_actions(envs) == [0, 0, 0] and encoded[-1] == [0, 1]
