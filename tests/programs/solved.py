"""Calls the solutions that make a tensor for a collective, with inputs on this rank's device."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.nn.parallel import DistributedDataParallel as DDP

from course_lib.distributed import rank_device
from course_lib.grading.tools import flat, network, numbers


def solution(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "solutions" / f"{name}.py")))


def results(rank, world_size):
    """Return a list of numbers for each solution."""
    rows, targets = (numbers(3 + rank, columns, seed=rank).to(rank_device()) for columns in (4, 2))
    model, calls, found = network().to(rank_device()), [], {}

    found["02_gather"] = solution("02_gather").gather_returns(rows[:, 0]).tolist()
    found["02_metrics"] = solution("02_metrics").mean_returns([("walk", 1.0), ("jump", rank)])
    model(rows).mean().backward()
    solution("03_average").average_gradients(model, len(rows))
    found["03_average"] = flat(parameter.grad for parameter in model.parameters()).tolist()
    found["06_totals"] = solution("06_totals").evaluate(lambda seed: (seed / 2, seed), 5)
    found["09_vote"] = solution("09_vote").vote({"agent": 2 + rank}, False, False)[0]

    learners = [SimpleNamespace(waiting=30 + 4 * it + rank, update=lambda it=it: calls.append(it)) for it in range(3)]
    solution("09_learners").update_some(learners)
    solution("10_queue").Feed(2).tick(lambda: 7, calls.append)
    solution("12_signal").train(lambda: calls.append(8), lambda: calls.append(9), 2)
    found["09_learners, 10_queue and 12_signal"] = calls

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    found["11_collectives"] = solution("11_collectives").learn(DDP(model), optimizer, [(rows, targets)], 2)
    return found
