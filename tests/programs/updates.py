"""Workers that make one PPO update from rollouts that every rank can reproduce."""

import copy
import dataclasses

import torch

from course_lib.rl.agent import Agent
from course_lib.rl.envs import make_envs, spaces_of
from course_lib.rl.rollout import Collector, Rollout
from course_lib.rl.update import ppo_update


def agent_and_rollout(settings):
    torch.set_num_threads(1)
    envs = make_envs(settings.env, settings.num_envs, "sync")
    agent = Agent(spaces_of(envs), settings.seed, torch.device("cpu"), torch.float64, settings.normalize)
    return agent, Collector(envs, settings.seed, range(settings.num_envs)).collect(
        agent.actor(), settings.rollout_steps
    )


def with_short_rollouts(rank, world_size, settings, lengths):
    """Environment i was cut after lengths[i] steps. One process gets all of them, with the missing steps masked."""
    agent, rollout = agent_and_rollout(settings)
    if world_size == 1:
        taken = torch.arange(settings.rollout_steps)[:, None] < torch.tensor(lengths)
        rollout = dataclasses.replace(rollout, valid=rollout.valid & taken)
    else:
        ends = {name: lengths[rank] + (name == "observations") for name in vars(rollout)}
        rollout = Rollout(**{name: field[: ends[name], [rank]] for name, field in vars(rollout).items()})
    ppo_update(agent, rollout, settings, update=1, lr=settings.lr)
    return torch.nn.utils.parameters_to_vector(agent.ddp_model.parameters()).detach()


def gradients(rank, world_size, settings):
    """Move the policy, so that some ratios are clipped, and return all that an update then sees and computes."""
    agent, rollout = agent_and_rollout(settings)
    for parameter in agent.policy.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    seen = []
    agent.step = lambda loss, *_: seen.extend(torch.autograd.grad(loss, list(agent.ddp_model.parameters())))
    losses, _ = ppo_update(agent, rollout, settings, update=1, lr=0)
    return rollout, agent.policy.state_dict(), agent.value.state_dict(), losses, seen


def beside_plain_torch(rank, world_size, settings):
    """Take the same steps with an agent, which is saved and loaded in between, and with copies of its networks."""
    agent, rollout = agent_and_rollout(settings)
    networks = {"policy": copy.deepcopy(agent.policy), "value": copy.deepcopy(agent.value)}
    optimizers = {name: torch.optim.Adam(network.parameters(), 0.01, eps=1e-5) for name, network in networks.items()}
    for scale in (1e-3, 1.0, 1e-2):  # only some gradients are large enough to be clipped
        saved, (agent, _) = agent.state_dict(), agent_and_rollout(settings)
        agent.load_state_dict(saved)
        agent.ddp_model.zero_grad()
        agent.step(sum(scale * (it - 1).square().mean() for it in agent.ddp_model(rollout.observations)), 0.01, 0.5)
        for name, network in networks.items():
            (scale * (network(rollout.observations) - 1).square().mean()).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            optimizers[name].step()
            optimizers[name].zero_grad()
    saved = agent.state_dict()
    ours = [(saved[name], saved[f"{name}_optimizer"]["state"]) for name in networks]
    return ours, [(networks[name].state_dict(), optimizers[name].state_dict()["state"]) for name in networks]
