"""Next-frame prediction: its data, losses, test errors and images."""

import math
import os
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch
from helpers import posix_only, raises_run_error, read_evaluation, read_scalars
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.tensorboard import SummaryWriter

from dqn_extras import next_frame_vizdoom as script

pytestmark = posix_only


@pytest.fixture(scope="module")
def dataset():
    """A replay buffer of 120 frames, and the (obs, action) of each, from a second rollout."""
    with script.start_game_process("VizdoomBasic-v1") as game:
        env = script.DoomEnv(game, 0)
        replay = script.collect_frames(env, np.random.default_rng(0), 120)
        (rng := np.random.default_rng(0)).integers(2**31)  # the replay buffer's seed
        return replay, [(step.obs, step.action) for step in islice(script.generate_random_steps(env, rng), 120)]


def compute_gradients(model_name, **changes):
    torch.manual_seed(0)
    frames, actions = torch.rand(2, 5, 60, 80), torch.tensor([0, 1])
    model = script.Model(script.Args(model_name, **changes), 2)
    model.backward(model.compute_losses(frames[:, :4], actions, frames[:, 4:]))
    return {name: torch.cat([p.grad.flatten() for p in part.parameters()]) for name, part in model.named_children()}


def test_loss_values():
    kl = script.compute_kl_divergence(torch.tensor([[2.0, 0], [0, 0]]), torch.tensor([[0, 1.0], [0, 0]]))
    assert kl == pytest.approx((2 + (math.e - 2) / 2) / 2)
    losses = script.compute_adversarial_losses(torch.tensor([math.log(3)]), torch.tensor([-math.log(4)]))
    assert losses == pytest.approx((math.log(5), -math.log(3 / 4) - math.log(4 / 5)))


def test_gan_gradients_are_separate():
    unweighted, weighted = (compute_gradients("gan", adversarial_weight=weight) for weight in (0, 1))
    assert torch.equal(unweighted["predictor"], compute_gradients("autoencoder")["predictor"])
    assert not torch.equal(unweighted["predictor"], weighted["predictor"])
    assert torch.equal(unweighted["discriminator"], weighted["discriminator"]) and weighted["discriminator"].any()


def test_vae_posterior_gets_reconstruction_gradient():
    assert compute_gradients("vae", kl_weight=0)["posterior"].any()


def test_vae_latent_is_sampled_from_posterior(monkeypatch):
    model, frames = script.Model(script.Args("vae"), 2), torch.zeros(1, 5, 60, 80)
    monkeypatch.setattr(model.posterior, "forward", lambda *_: torch.tensor([[3.0] * 8 + [math.log(4)] * 8]))
    monkeypatch.setattr(model.predictor, "forward", predict := Mock(return_value=frames[:, 4:] + 0.5))
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    losses = model.compute_losses(frames[:, :4], torch.tensor([0]), frames[:, 4:])
    assert predict.call_args.args[2][0].tolist() == pytest.approx([3 + 2] * 8)
    assert losses["total"].item() == pytest.approx(0.25 + model.args.kl_weight * 4 * (9 + 4 - math.log(4) - 1))


def test_learning_rate_decays_linearly(dataset):
    rates = []
    model = script.Model(script.Args(updates=4, batch_size=1, learning_rate=0.004, cuda=False), 4)
    with register_optimizer_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])):
        script.fit_model(model, dataset[0], Mock())
    assert rates == pytest.approx([0.004, 0.003, 0.002, 0.001])


def test_model_is_fitted_to_next_frame(dataset):
    batch = dataset[0].sample(2)
    model = script.Model(script.Args(updates=1, cuda=False), 4)
    model.compute_losses = Mock(wraps=model.compute_losses)
    script.fit_model(model, Mock(sample=lambda _: batch), Mock())
    frames, actions, next_frame = model.compute_losses.call_args.args
    assert np.array_equal((255 * frames).round(), batch.obs) and np.array_equal(actions, batch.actions)
    assert np.array_equal((255 * next_frame).round(), batch.next_obs[:, -1:])


def test_target_is_next_frame_and_never_blank(dataset):
    replay, steps = dataset
    batch = replay.get(replay.ids())
    assert np.array_equal(batch.obs, [steps[i - 1][0] for i in batch.ids])
    assert np.array_equal(batch.next_obs[:, -1], [steps[i][0][-1] for i in batch.ids])
    assert batch.actions.tolist() == [steps[i][1] for i in batch.ids]
    assert all(obs[-1].any() for obs, _ in steps) and sum(not obs[2].any() for obs, _ in steps) > 2


def test_error_values(monkeypatch):
    monkeypatch.setattr(script, "predict_frames", lambda _, obs, actions: np.uint8([[[0]], [[153]], [[204]]]))
    steps = [
        SimpleNamespace(obs=np.uint8([[[intensity]]]), actions=actions, action=1)
        for intensity, actions in [(255, []), (102, [1])]
    ]
    expected = {"mse": 0.2**2, "wrong_action_mse": 0.4**2, "copy_last_frame_mse": 0.6**2}
    assert script.compute_test_errors(None, steps, 3) == pytest.approx(expected)


@pytest.mark.parametrize(("model_name", "losses"), [("gan", ["adversarial", "discriminator"]), ("vae", ["kl"])])
def test_model_beats_copying_last_frame(model_name, losses, dataset):
    torch.manual_seed(0)
    model, batch = script.Model(script.Args(model_name, updates=20, batch_size=2, cuda=False), 4), dataset[0].sample(32)
    with SummaryWriter("run") as writer:
        script.fit_model(model, dataset[0], writer)
    assert set(read_scalars("run")) == {f"losses/{name}" for name in ["mse", "total", *losses]}
    predicted, actual = script.predict_frames(model.predictor, batch.obs, batch.actions), batch.next_obs[:, -1] / 1
    assert np.mean((predicted - actual) ** 2) < np.mean((batch.obs[:, -1] - actual) ** 2)


def test_run_learns_and_writes_images():
    children = psutil.Process().children()
    directory = script.train(script.Args(train_frames=100, test_frames=20, updates=30, batch_size=2, cuda=False))
    assert set(read_scalars(directory)) == {"losses/mse", "losses/total"}
    assert read_evaluation(directory)["mse"] < read_evaluation(directory)["copy_last_frame_mse"]
    with Image.open(directory / "predictions.png") as table, Image.open(directory / "rollout.gif") as rollout:
        actual = [np.array(table)[24:204, left : left + 240].tobytes() for left in range(130, table.width, 244)]
        assert len(actual) == 4 and len(set(actual)) > 2 and rollout.n_frames > 1
    assert os.listdir() == ["runs"] and psutil.Process().children() == children


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"run_dir": "."}, r"already contains model\.pt"),
        ({"run_dir": "model.pt"}, r"cannot write to model\.pt"),
    ],
)
def test_invalid_input_is_rejected_before_training(changes, message):
    Path("model.pt").write_text("weights")
    with raises_run_error(message):
        script.train(script.Args(**changes))
    assert os.listdir() == ["model.pt"] and Path("model.pt").read_text() == "weights"
