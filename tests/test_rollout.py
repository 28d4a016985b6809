import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

from course_lib.rl.advantages import gae
from course_lib.rl.envs import make_envs, sizes
from course_lib.rl.networks import make_policy
from course_lib.rl.rollout import Collector, Rollout
from course_lib.rl.tasks import CENTRE, JUMPS, SIDE

FORAGER = "course_lib/Forager-v0"


def advantage_by_definition(t, rewards, values, endings, gamma, gae_lambda):
    total = 0.0
    for k in range(t, len(rewards)):
        future = 0.0 if endings[k] in ("terminated", "both") else values[k + 1]
        total += (gamma * gae_lambda) ** (k - t) * (rewards[k] + gamma * future - values[k])
        if endings[k]:
            break
    return total


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.sampled_from([None, None, "terminated", "truncated", "both"]), min_size=1, max_size=12),
    st.booleans(),
    st.floats(0, 1),
    st.floats(0, 1),
)
def test_gae_matches_its_definition(endings, starts_with_a_reset, gamma, gae_lambda):
    valid = [not starts_with_a_reset]
    for t in range(len(endings)):
        endings[t] = endings[t] if valid[t] else None
        valid.append(not endings[t])
    generator = np.random.default_rng(0)
    rewards, values = generator.normal(size=len(endings)), generator.normal(size=len(endings) + 1)

    def column(items):
        return torch.tensor(items)[:, None]

    flags = [column([ending in (kind, "both") for ending in endings]) for kind in ("terminated", "truncated")]
    rollout = Rollout(None, None, None, column(rewards), *flags, column(valid[:-1]), None)
    advantages, targets = gae(rollout, column(values), gamma, gae_lambda)
    for t in range(len(endings)):
        expected = advantage_by_definition(t, rewards, values, endings, gamma, gae_lambda) if valid[t] else 0
        assert advantages[t].item() == pytest.approx(expected, abs=1e-12)
        assert targets[t].item() == pytest.approx(expected + values[t], abs=1e-12)


@pytest.mark.parametrize("vectorization", ["auto", "sync", "async"])
def test_reset_steps_are_marked_and_returns_span_rollouts(vectorization):
    envs = make_envs("CartPole-v1", 2, vectorization)
    collector, policy = Collector(envs, seed=0, indices=range(2)), make_policy(4, 2)
    rollouts = [collector.collect(policy, 7) for _ in range(30)]
    envs.close()
    valid, ended, rewards, returns = (
        torch.cat([getattr(rollout, name) for rollout in rollouts])
        for name in ("valid", "ended", "rewards", "episode_returns")
    )
    assert ended.sum() > 5
    assert torch.equal(valid[1:], ~ended[:-1])
    assert torch.equal(rewards, valid.float())  # CartPole pays 1 for every real step
    for env in range(2):
        ends = ended[:, env].nonzero().flatten()
        assert returns[ends, env].tolist() == (ends.diff(prepend=torch.tensor([-2])) - 1).tolist()
    for rollout in rollouts:  # the observation after a fall is the fallen pole, not the next episode's first
        assert (rollout.observations[1:][rollout.terminated][:, 2].abs() > 0.2).all()


def test_actions_are_samples_of_the_policy():
    policy = torch.nn.Linear(4, 2)
    policy.load_state_dict({"weight": torch.zeros(2, 4), "bias": torch.tensor([0.2, 0.8]).log()})
    rollout = Collector(make_envs("CartPole-v1", 100), 0, range(100)).collect(policy, 100)
    assert rollout.actions.float().mean().item() == pytest.approx(0.8, abs=0.02)  # five standard errors
    assert torch.allclose(rollout.log_probs.exp(), torch.where(rollout.actions == 1, 0.8, 0.2))


def test_no_two_seeds_or_indices_share_an_environment():
    collectors = [Collector(make_envs("CartPole-v1", 3, "sync"), seed, range(3)) for seed in (1, 2)]
    starts = torch.cat([collector.collect(make_policy(4, 2), 1).observations[0] for collector in collectors])
    assert len(starts.unique(dim=0)) == 6


def test_forager_is_a_proper_environment_of_the_promised_shape():
    check_env(gym.make(FORAGER).unwrapped, skip_render_check=True)
    assert sizes(make_envs(FORAGER, 1)) == (227, 13)


def test_forager_pays_for_the_food_that_it_shows_and_starves_without():
    env = gym.make(FORAGER)
    for action, (rows, columns) in enumerate(JUMPS):
        for seed in range(10):
            field = env.reset(seed=seed)[0][:-2].reshape(SIDE, SIDE)
            assert env.step(action)[1] == field[CENTRE + rows, CENTRE + columns]
    env.reset(seed=0)
    assert [env.step(JUMPS.index((0, 0)))[2] for _ in range(12)] == [False] * 11 + [True]
