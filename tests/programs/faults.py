"""Workers with one fault each, which `fixed` removes. A good finding points at a line marked "here"."""

import contextlib
import io
import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP


class Actor(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)


class Critic(Actor):
    pass


def learner(rank, module=None, **options):
    torch.manual_seed(rank)
    model = DDP(module or Actor(), **options)
    return model, torch.optim.SGD(model.parameters(), lr=0.05)


def loss_of(model):
    return model(torch.randn(8, 4)).square().mean()


def train(model, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()


def uneven_batches(rank, world_size, fixed):
    model, optimizer = learner(rank)
    train(model, optimizer, 5 if fixed or rank != 2 else 3)  # <- here
    dist.destroy_process_group()


def leaves_and_lingers(rank, world_size, fixed):
    if rank == 0 or fixed:
        dist.all_reduce(torch.ones(1))  # <- here
    dist.destroy_process_group()
    time.sleep(0 if fixed else 300)


def exits_without_a_word(rank, world_size, fixed, leave=sys.exit):
    dist.barrier()
    if rank == 1 and not fixed:
        leave(0)
    dist.barrier()  # <- here


def exits_without_unwinding(rank, world_size, fixed):
    exits_without_a_word(rank, world_size, fixed, lambda status: os._exit(status))  # <- here


def logs_on_rank_0(rank, world_size, fixed):
    model, optimizer = learner(rank)
    for _ in range(3):
        train(model, optimizer)
        if rank == 0 or fixed:
            dist.all_reduce(torch.ones(1))  # <- here
    dist.barrier()


def gathers_ragged_returns(rank, world_size, fixed):
    returns = torch.ones(6 if fixed else 3 + rank)
    dist.all_gather([torch.empty_like(returns) for _ in range(world_size)], returns)  # <- here


def broadcasts_from_itself(rank, world_size, fixed):
    dist.broadcast(torch.ones(3), src=0 if fixed else rank)  # <- here


def reduces_in_two_ways(rank, world_size, fixed):
    dist.all_reduce(torch.ones(3), dist.ReduceOp.MAX if rank == 3 and not fixed else dist.ReduceOp.SUM)  # <- here


def after_the_ring_has_wrapped(rank, world_size, fixed):
    for _ in range(2500):
        dist.all_reduce(torch.ones(1))
    if rank == 1 and not fixed:
        dist.broadcast(torch.ones(1), 0)  # <- here
    dist.barrier()


def in_one_subgroup(rank, world_size, fixed):
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    train(*learner(rank, process_group=group), 3)
    if rank == 3 and not fixed:
        dist.all_gather_object([None, None], "scores", group)  # <- here
    dist.barrier(group)
    dist.barrier()


def group_made_by_members_only(rank, world_size, fixed):
    for members in ([0, 1], [1, 2]):
        if rank in members or fixed:
            dist.new_group(members)  # <- here
    dist.barrier()


def group_made_by_one_rank(rank, world_size, fixed):
    if rank == 0 or fixed:
        dist.new_group()  # <- here
    dist.barrier()


def a_group_for_each_model(rank, world_size, fixed):
    learners = [learner(rank, module, process_group=dist.new_group()) for module in (Actor(), Critic())]
    for model, optimizer in learners if rank == 0 or fixed else reversed(learners):
        train(model, optimizer)  # <- here


def both_receive_first(rank, world_size, fixed):
    for operation in (dist.send, dist.recv) if fixed and rank == 0 else (dist.recv, dist.send):
        operation(torch.ones(1), 1 - rank)  # <- here


def barrier_in_finally(rank, world_size, fixed):
    try:
        if rank == 1 and not fixed:
            raise KeyError("reward")
        dist.all_reduce(torch.ones(1))
    finally:
        dist.barrier()  # <- here


def models_in_another_order(rank, world_size, fixed):
    learners = [learner(rank, Actor()), learner(rank, Critic())]
    for step in range(6):
        for model, optimizer in reversed(learners) if step == 4 and rank == 1 and not fixed else learners:
            train(model, optimizer)  # <- here


def skips_a_head(rank, world_size, fixed):
    class TwoHeads(nn.Sequential):
        def forward(self, x):
            return self[0](x) + (self[1](x) if rank == 0 else 0)

    train(*learner(rank, TwoHeads(Actor(), Critic()), find_unused_parameters=fixed))  # <- here
    dist.barrier()


def forgets_to_wrap_the_critic(rank, world_size, fixed):
    torch.manual_seed(0)
    critic = DDP(Critic()) if fixed else Critic()
    actor, _ = learner(rank)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
    for _ in range(3):
        (loss_of(actor) + loss_of(critic)).backward()
        optimizer.step()  # <- here


def learns_a_temperature_alone(rank, world_size, fixed):
    log_alpha = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.Adam([log_alpha])
    for step in range(3):
        optimizer.zero_grad()
        (log_alpha * (1 - 2 * rank + step / 10)).sum().backward()  # opposite signs, so the norms stay equal
        if fixed:
            dist.all_reduce(log_alpha.grad)
        optimizer.step()  # <- here


def learns_a_temperature_with_one_equal_step(rank, world_size, fixed):
    log_alpha = torch.ones((), requires_grad=True)
    optimizer = torch.optim.Adam([log_alpha])
    for step in range(4):
        optimizer.zero_grad()
        (log_alpha * (1 + rank + step)).backward()  # the same sign, so Adam's first step is the same
        if fixed:
            dist.all_reduce(log_alpha.grad)
        optimizer.step()  # <- here


def never_leaves_no_sync(rank, world_size, fixed):
    model, optimizer = learner(rank)
    for index in range(8):
        with model.no_sync() if index % 4 != 3 or not fixed else contextlib.nullcontext():
            loss_of(model).backward()  # <- here
        if index % 4 == 3:
            optimizer.step()


def two_forwards_then_two_backwards(rank, world_size, fixed):
    model, optimizer = learner(rank)
    losses = [loss_of(model), loss_of(model)]
    for loss in [sum(losses)] if fixed else losses:
        loss.backward()  # <- here
    optimizer.step()


def steps_before_the_bucket_is_full(rank, world_size, fixed):
    class Both(nn.Sequential):
        def forward(self, x):
            return [head(x).square().mean() for head in self]

    model, optimizer = learner(rank, Both(Actor(), Critic()))
    losses = model(torch.randn(8, 4))
    for loss in [sum(losses)] if fixed else losses:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()  # <- here


def schedules_on_rank_0(rank, world_size, fixed):
    model, optimizer = learner(rank)
    for step in range(700):
        train(model, optimizer)  # <- here
        if step == 499 and (rank == 0 or fixed):
            optimizer.param_groups[0]["lr"] *= 8
        with torch.no_grad():
            model.module.bias += 0.1  # keeps the gradients from dying out


def resumes_on_rank_0(rank, world_size, fixed):
    model, optimizer = learner(rank)
    train(model, optimizer, 2)
    if rank == 0 or fixed:
        model.module.load_state_dict({"weight": torch.ones(2, 4), "bias": torch.ones(2)})
    train(model, optimizer, 2)  # <- here


def skips_a_step_on_its_own(rank, world_size, fixed):
    model, optimizer = learner(rank)
    for step in range(6):
        optimizer.zero_grad()
        loss_of(model).backward()
        if not (step == 3 and (rank == 2 or fixed)):
            optimizer.step()  # <- here


def each_skips_another_step(rank, world_size, fixed):
    model, optimizer = learner(rank)
    for step in range(6):
        optimizer.zero_grad()
        loss_of(model).backward()
        if step != (2 if fixed else 2 + rank):
            optimizer.step()  # <- here


def updates_by_hand_past_the_wrapper(rank, world_size, fixed):
    model, _ = learner(rank)
    loss_of(model if fixed else model.module).backward()  # <- here
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad


def hidden_by_join(rank, world_size, fixed):
    model, optimizer = learner(rank)
    with Join([model]):
        for _ in range(3 + rank):
            optimizer.zero_grad()
            loss_of(model).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1 if fixed else 0.1 * (1 + rank))
            optimizer.step()  # <- here


def a_join_for_each_model(rank, world_size, fixed):
    (actor, first), (critic, second) = learner(rank, Actor()), learner(rank, Critic())
    joins = [Join([actor, critic])] if fixed else [actor.join(), critic.join()]
    with contextlib.ExitStack() as stack:  # <- here
        for join in joins:
            stack.enter_context(join)
        for _ in range(6 - 3 * rank):
            train(actor, first)
            train(critic, second)


def mirrored_inside_join(rank, world_size, fixed):
    model, optimizer = learner(rank, nn.Linear(1, 1, bias=False))
    nn.init.zeros_(model.module.weight)
    with model.join():
        (model if fixed else model.module)(torch.tensor([1.0 - 2 * rank])).sum().backward()  # <- here
        optimizer.step()


def same_data_behind_dropout(rank, world_size, fixed):
    model, optimizer = learner(rank, nn.Sequential(nn.Dropout(), Actor()))
    data = torch.Generator().manual_seed(rank if fixed else 0)
    for _ in range(5):
        model(torch.randn(8, 4, generator=data)).sum().backward()  # <- here
        optimizer.step()


def a_critic_of_its_own(rank, world_size, fixed):
    torch.manual_seed(rank)
    critic = DDP(Critic()) if fixed else Critic()
    train(critic, torch.optim.SGD(critic.parameters(), lr=0.1), 3)  # <- here


def reads_from_the_wrapper(rank, world_size, fixed):
    model, _ = learner(rank)
    return (model.module if fixed else model).in_features  # <- here


def loads_a_prefixed_checkpoint(rank, world_size, fixed):
    model, _ = learner(rank)
    torch.save((model.module if fixed else model).state_dict(), file := io.BytesIO())
    Actor().load_state_dict(torch.load(io.BytesIO(file.getvalue())))  # <- here


def joins_a_listener_before_sending(rank, world_size, fixed):
    listener = threading.Thread(target=lambda: dist.recv(torch.ones(1), 1 - rank))  # <- here
    listener.start()
    if not fixed:
        listener.join()
    dist.send(torch.ones(1), 1 - rank)
    listener.join()


def leaves_from_a_handler(rank, world_size, fixed):
    try:
        if rank == 1 and not fixed:
            raise KeyError("reward")  # <- here
        dist.all_reduce(torch.ones(1))
    except KeyError:
        dist.destroy_process_group()


def three_ranks_apart_as_join_ends(rank, world_size, fixed):
    model, optimizer = learner(rank)
    with model.join():  # <- here
        train(model, optimizer, 2 if rank == 0 else 3)
        if rank == 1 and not fixed:
            model.module.bias.data += 1


def a_broadcast_hides_it_halfway(rank, world_size, fixed):
    model, optimizer = learner(rank)
    for _ in range(4):
        optimizer.zero_grad()
        loss_of(model if fixed else model.module).backward()  # <- here
        optimizer.step()
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    train(model, optimizer, 4)


def a_load_hides_an_unwrapped_critic(rank, world_size, fixed):
    torch.manual_seed(0)
    critic = DDP(Critic()) if fixed else Critic()
    torch.manual_seed(1 + rank)
    train(critic, torch.optim.SGD(critic.parameters(), lr=0.1), 4)  # <- here
    dist.broadcast_object_list(best := [critic.state_dict()])
    critic.load_state_dict(best[0])


def converts_after_wrapping(rank, world_size, fixed):
    model, optimizer = learner(rank, Actor().double() if fixed else Actor())
    model.double()
    model(torch.randn(8, 4).double()).square().mean().backward()  # <- here
    optimizer.step()


def sets_gradients_itself(rank, world_size, fixed):
    model, optimizer = learner(rank)
    parameters = list(model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss_of(model.module), parameters), strict=True):
        parameter.grad = gradient.contiguous()
        if fixed:
            dist.all_reduce(parameter.grad)
    optimizer.step()  # <- here


def averages_by_hand_at_its_own_rate(rank, world_size, fixed):
    torch.manual_seed(0)
    model = Actor()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 if fixed else 0.1 * (1 + rank))
    torch.manual_seed(1 + rank)
    loss_of(model).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()  # <- here


def one_of_twelve_logs(rank, world_size, fixed):
    for _ in range(5):
        dist.all_reduce(torch.ones(1))
    if rank == 7 and not fixed:
        dist.broadcast(torch.ones(1), 7)  # <- here
    dist.barrier()


def skips_a_step_under_a_schedule(rank, world_size, fixed):
    model, optimizer = learner(rank)
    for step in range(6):
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
        loss_of(model).backward()
        if fixed or (rank, step) != (1, 2):
            optimizer.step()  # <- here


def a_load_hides_it_in_a_long_run(rank, world_size, fixed):
    model, optimizer = learner(rank)
    for step in range(1500):
        optimizer.param_groups[0]["lr"] = 0.01 if fixed or not 200 < step < 400 else 0.01 * (1 + rank)
        (model(torch.randn(8, 4)) - torch.randn(8, 2)).square().mean().backward()
        optimizer.step()  # <- here
        optimizer.zero_grad()
        if step == 403:
            dist.broadcast_object_list(state := [model.state_dict()])
            model.load_state_dict(state[0])


def skips_one_of_two_optimizers(rank, world_size, fixed):
    model, _ = learner(rank)
    optimizers = [torch.optim.SGD([model.module.weight], lr=0.1), torch.optim.SGD([model.module.bias], lr=0.2)]
    for step in range(4):
        loss_of(model).backward()
        for optimizer in optimizers[not fixed and (rank, step) == (1, 2) :]:
            optimizer.step()  # <- here
