"""One update against other accounts of it: Stable-Baselines3, numpy, and one process with all the data."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from course_lib import launch
from course_lib.distributed.collectives import Moments
from course_lib.rl.advantages import gae
from course_lib.rl.envs import Spaces
from course_lib.rl.fast_mlp import accelerated
from course_lib.rl.networks import policy_for
from course_lib.rl.settings import Settings
from tests.support import ROOT

UPDATES = ROOT / "tests" / "programs" / "updates.py"


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "course_lib/Catch-v0"])
def test_a_shortened_rollout_weighs_as_much_as_its_samples(env):
    """With eight minibatches of four steps, the rank that has two steps often has nothing to add."""
    normalize = "returns" if "Catch" in env else "both"
    arguments = [
        Settings(env=env, num_envs=3, rollout_steps=32, minibatches=8, epochs=2, normalize=normalize),
        [32, 11, 2],
    ]
    (alone,), shared = (launch(f"{UPDATES}:with_short_rollouts", n, arguments, backend="gloo").results for n in (1, 3))
    assert all((weights - alone).abs().max() < 1e-10 for weights in shared)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any), st.sampled_from([0, 1e9]))
def test_merged_moments_are_those_of_the_pooled_samples(sizes, offset):
    samples = np.random.default_rng(0).normal(offset, 1, (sum(sizes), 2))
    merged = Moments.merge(torch.stack([Moments.of(part).stacked() for part in torch.tensor(samples).split(sizes)]))
    assert merged.count.tolist() == [len(samples)] * 2
    assert merged.mean.numpy() == pytest.approx(samples.mean(0), rel=1e-14, abs=1e-14)
    assert merged.variance.numpy() == pytest.approx(samples.var(0), abs=1e-5 if offset else 1e-13)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"], ids=["terminations", "truncations"])
def test_gae_losses_and_gradients_are_those_of_stable_baselines3(env):
    peer = pytest.importorskip("stable_baselines3")
    ours = Settings(
        env=env, num_envs=1, rollout_steps=450, minibatches=1, epochs=1, entropy_coef=0.05, normalize="none"
    )
    rollout, policy, value, losses, gradients = launch(f"{UPDATES}:gradients", 1, [ours], backend="gloo").results[0]
    steps = rollout.valid[:, 0].nonzero().flatten().tolist()  # its environments have no reset steps
    assert rollout.ended.sum() >= 2

    options = {"gamma": ours.gamma, "gae_lambda": ours.gae_lambda, "ent_coef": 0.05, "vf_coef": 1, "max_grad_norm": 1e9}
    sizes = {"n_steps": len(steps), "batch_size": len(steps), "n_epochs": 1}
    model = peer.PPO("MlpPolicy", gym.make(env), 0.0, **sizes, **options, normalize_advantage=False, device="cpu")
    net, buffer = model.policy, model.rollout_buffer
    theirs = [*net.mlp_extractor.policy_net.parameters(), *net.action_net.parameters()]
    theirs += [net.log_std] if env == "Pendulum-v1" else []
    theirs += [*net.mlp_extractor.value_net.parameters(), *net.value_net.parameters()]
    for parameter, weights in zip(theirs, [*policy.values(), *value.values()], strict=True):
        parameter.data.copy_(weights)

    values = net.predict_values(rollout.observations[:, 0].float()).detach()
    for t in steps:
        cut_off = rollout.truncated[t] & ~rollout.terminated[t]
        reward = rollout.rewards[t] + ours.gamma * values[t + 1] * cut_off  # as its own collect_rollouts does
        starts = np.array([t == 0 or not rollout.valid[t - 1]])
        arrays = (tensor.numpy() for tensor in (rollout.observations[t], rollout.actions[t], reward))
        buffer.add(*arrays, starts, values[t], rollout.log_probs[t])
    buffer.compute_returns_and_advantage(values[steps[-1] + 1], rollout.ended[steps[-1]].numpy())
    advantages, targets = gae(rollout, values.double(), ours.gamma, ours.gae_lambda)
    assert advantages[steps].numpy() == pytest.approx(buffer.advantages, abs=1e-3)  # it computes in float32
    assert targets[steps].numpy() == pytest.approx(buffer.returns, abs=1e-3)

    # It would standardise each minibatch by its own sample deviation. Ours is that of the whole rollout.
    buffer.advantages = (buffer.advantages - buffer.advantages.mean()) / buffer.advantages.std()
    model.set_logger(log := peer.common.logger.Logger(None, []))
    model.train()
    names = ("policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl")
    logged = torch.tensor([float(log.name_to_value[f"train/{name}"]) for name in names]) * torch.tensor([1, 1, -1, 1])
    assert 0.05 < log.name_to_value["train/clip_fraction"] < 0.95
    assert torch.allclose(losses.float(), logged, rtol=1e-4, atol=1e-5)
    for gradient, parameter in zip(gradients, theirs, strict=True):
        assert (gradient - parameter.grad).norm() < 1e-4 * gradient.norm()


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("batch", [(0,), (7,), (3, 5)])
def test_the_accelerated_mlp_has_the_outputs_and_gradients_of_the_plain_one(batch, continuous):
    torch.manual_seed(0)
    plain = policy_for(Spaces("vector", (4,), 3, continuous)).double()
    quick, inputs = accelerated(plain), torch.randn(*batch, 4, dtype=torch.float64)
    assert quick is not plain and list(map(id, quick.parameters())) == list(map(id, plain.parameters()))
    upstream = torch.randn_like(plain(inputs))
    ours, theirs = (torch.autograd.grad(network(inputs), [*plain.parameters()], upstream) for network in (quick, plain))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-13)
    with torch.no_grad():
        torch.testing.assert_close(quick(inputs), plain(inputs), rtol=0, atol=1e-14)


def test_steps_and_saved_state_are_those_of_two_plain_optimizers_with_torchs_clipping():
    ours, theirs = launch(f"{UPDATES}:beside_plain_torch", 1, [Settings(num_envs=2)], backend="gloo").results[0]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)
