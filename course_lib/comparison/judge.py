"""Finds the first step at which N ranks part from one, and says why as far as the evidence goes. Pure functions."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from course_lib.comparison.schema import Batch, Gap, Parameter, Step
from course_lib.diagnosis import wording
from course_lib.diagnosis.findings import Finding, Location, locate

Cause = Literal["initial-weights", "data", "gradient-scale", "gradient", "update"]
Moment = Mapping[int, Step]  # one step, by rank

_FLOAT32, _FLOAT64 = 2e-4, 1e-6  # the share of a gradient that rounding may be; float64 often has float32 inputs
_SETTING, _WEIGHTS = 2e-6, 1e-5
_COMPARABLE = (
    "To make the script comparable, the ranks together must use the same samples in each step as one rank does. "
    "Check how the script seeds its environments, shuffles its samples and divides them among the ranks."
)


@dataclass(frozen=True)
class Difference:
    step: int
    cause: Cause | None
    message: str
    fix: str
    lesson: str
    parameters: tuple[str, ...] = ()
    locations: tuple[Location, ...] = ()


def first_difference(
    one: Sequence[Step], many: Mapping[int, Sequence[Step]], findings: Sequence[Finding] = ()
) -> Difference | None:
    """`findings` are what the diagnosis says of the run on N ranks."""
    longest = max(map(len, many.values()))
    moments = [{rank: steps[n] for rank, steps in many.items() if n < len(steps)} for n in range(longest)]
    if initial := _initial_weights(moments):
        return initial
    for reference, moment in zip(one, moments, strict=False):
        if found := _at_step(reference, moment, moments, findings):
            return found
    if len(one) == longest:
        return None
    step = min(len(one), longest) + 1
    counts = (
        f"One rank ended after {len(one)} steps" if len(one) < longest else f"The ranks ended after {longest} steps"
    )
    fix = "Make the number of steps depend on totals over all ranks, and decide an early stop from all ranks' data."
    return Difference(step, None, f"{counts}, but the other run went on to step {step}.", fix, "05_beyond_gradients")


def largest_gap(many: Mapping[int, Sequence[Step]]) -> float:
    """Return the largest distance between two gradients, as a share of one rank's."""
    return max(_share([it.gradient for it in step.parameters or ()]) for run in many.values() for step in run)


def _share(gaps: Sequence[Gap]) -> float:
    return math.hypot(*(gap.distance for gap in gaps)) / (math.hypot(*(gap.reference for gap in gaps)) or 1)


def _names(parameters: Sequence[Parameter]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(parameter.name for parameter in parameters))


def _moved(parameter: Parameter) -> bool:
    return not parameter.weights.distance <= max(_WEIGHTS, 4 * parameter.epsilon) * parameter.weights.reference


def _initial_weights(moments: Sequence[Moment]) -> Difference | None:
    fix = (
        "Call torch.manual_seed with the same seed on every rank, and for any number of ranks, before you build the "
        "networks. Seed by rank only afterwards. If the script resumes from a checkpoint, start both runs without one."
    )
    for moment in moments:
        for step in moment.values():
            if step.parameters is None and step.number == 1:
                message = "The optimizer has other parameters than on one rank, in number or in shape."
                return Difference(0, "initial-weights", message, "Build the same model for any number of ranks.", "")
        odd = {
            rank: [it.name for it in step.parameters or () if it.is_new and _moved(it)]
            + [name for name, gap in step.frozen.items() if gap.distance > _WEIGHTS * gap.reference]
            for rank, step in moment.items()
        }
        if odd := {rank: parameters for rank, parameters in odd.items() if parameters}:
            names = tuple(dict.fromkeys(name for some in odd.values() for name in some))
            message = f"The first weights of {wording.ranks(odd)} are not those of the run on one rank."
            if 0 not in odd:
                fix = "Rank 0's are right. Wrap the network in DDP, and change no weight after wrapping it."
            return Difference(0, "initial-weights", message, fix, "03_ddp_from_scratch", names)
    return None


def _precision(step: Step, parameter: Parameter) -> float:
    epsilon = max(step.epsilon, parameter.epsilon)
    return _FLOAT64 if epsilon < 1e-10 else max(_FLOAT32, 8 * epsilon)


def _tolerances(step: Step, moments: Sequence[Moment]) -> list[float]:
    """Rounding goes by the size of what was added up, and a gradient that cancels out is far smaller than that.

    So a parameter is also measured by the others of its layer, and by itself at the other steps. A bias or an offset
    may cancel out at every step, so it is allowed a few roundings of a typical number of the whole gradient.
    """
    parameters = step.parameters or ()
    others = [it.parameters for moment in moments for it in moment.values() if it.optimizer == step.optimizer]
    history = [[it.gradient.reference for it in other] for other in others if other and len(other) == len(parameters)]
    usual = [statistics.median(norms) for norms in zip(*history, strict=True)]
    norms = [parameter.gradient.reference for parameter in parameters]
    typical = math.hypot(*norms) / math.sqrt(sum(math.prod(it.shape) for it in parameters) or 1)
    layers: dict[str, float] = {}
    for parameter, norm in zip(parameters, norms, strict=True):
        layers[_layer(parameter)] = max(norm, layers.get(_layer(parameter), 0))
    return [
        _precision(step, parameter) * max(median, layers[_layer(parameter)])
        + 32 * parameter.epsilon * typical * math.sqrt(math.prod(parameter.shape)) * (len(parameter.shape) < 2)
        for parameter, median in zip(parameters, usual, strict=True)
    ]


def _layer(parameter: Parameter) -> str:
    layer, _, last = parameter.name.rpartition(".")
    return layer if "weight" in last or "bias" in last else parameter.name


def _at_step(one: Step, moment: Moment, moments: Sequence[Moment], findings: Sequence[Finding]) -> Difference | None:
    where = sum((locate(rank, step.site[:1]) for rank, step in moment.items()), ())
    for number, cause, message, fix, lesson, parameters in _differences(one, moment, moments, findings):
        return Difference(number, cause, message, fix, lesson, _names(parameters), where)
    return None


def _differences(
    one: Step, moment: Moment, moments: Sequence[Moment], findings: Sequence[Finding]
) -> Iterator[tuple[int, Cause | None, str, str, str, Sequence[Parameter]]]:
    """Yield them in the order of a step: weights, data, gradient, update."""
    number, at = one.number, f"At optimizer step {one.number}"
    if any(step.parameters is None for step in moment.values()):
        fix = "Decide which optimizer steps from counts that do not depend on the number of ranks."
        yield number, None, f"{at}, the ranks step other parameters than one rank does.", fix, "09_many_models", ()
    if moved := [it for step in moment.values() for it in step.parameters or () if _moved(it)]:
        message = f"After optimizer step {number - 1}, the weights were changed in another way than on one rank."
        fix = "Look for noise, clamping, averaging or a load between two steps."
        yield number - 1, "update", message, fix, "03_ddp_from_scratch", moved

    wrong: list[Parameter] = []
    factors: list[float | None] = []
    for step in moment.values():
        pairs = zip(step.parameters or (), _tolerances(step, moments), strict=True)
        mine = [(it, tolerance) for it, tolerance in pairs if not it.gradient.distance <= tolerance]
        wrong += [parameter for parameter, _ in mine]
        factors.append(_factor(mine, step.world_size))
    factor = (
        factors[0] if all(it and factors[0] and math.isclose(it, factors[0], rel_tol=0.01) for it in factors) else None
    )
    changed = [it for step in moment.values() for it in step.parameters or () if _steps_otherwise(step, it)]
    rates = [(value, step.settings.get(key, 0)) for key, value in _rates(one).items() for step in moment.values()]
    is_made_up = (
        factor
        and not changed
        and any(old for old, _ in rates)
        and all(math.isclose(old, new * factor, rel_tol=1e-3) for old, new in rates)
    )
    if wrong and not is_made_up:
        if any(step.scaled != one.scaled for step in moment.values()):
            message = f"Before optimizer step {number}, GradScaler skipped another number of steps than on one rank."
            fix = "That is no fault. For this comparison, lower its `init_scale` until nothing overflows."
            yield number, None, message, fix, "", ()
        if len(counts := {step.forwards for step in moment.values()}) > 1:
            late = wording.ranks(rank for rank, step in moment.items() if step.forwards == max(counts))
            fix = "Decide whether to step from the averaged gradient or by an all_reduce, never from a rank's own loss."
            yield number, "update", f"{at}, {late} skipped a step that others took.", fix, "07_debugging_desyncs", ()
        if data := _other_data(one, moment):
            message = f"{at}, the two runs used different data: {data}."
            fix = f"{_COMPARABLE} If it normalises the model's inputs, it must use the mean of all ranks' samples."
            evidence, lesson = "", "04_two_network_ppo"
            if drift := next((it for it in findings if it.kind == "state-drifts"), None):
                evidence = f" The numbers in `{drift.subject}` differ between the ranks, which may be why."
                fix, lesson = "Update a normaliser with the sums and counts of all ranks.", drift.lesson
            elif any(it.kind == "identical-data" for it in findings):
                evidence = " All ranks had the same data."
            yield number, "data", message + evidence, fix, lesson, wrong
        if factor:
            message = f"{at}, the gradient has the right direction, but is {factor:.4g} times as large as on one rank."
            fix = (
                "DDP divides the sum of the ranks' gradients by their number, so each rank's loss must be a mean over "
                "its own samples, and not a sum. After an all_reduce of your own, divide by the number of ranks once."
            )
            yield number, "gradient-scale", message, fix, "03_ddp_from_scratch", wrong
        share = _share([parameter.gradient for parameter in wrong])
        amount = f"differs by {100 * share:.2g}%" if share < 0.995 else "is completely different"
        inputs = "the model's inputs were the same, but" if one.batches else "no model's inputs were seen, and"
        why, fix, lesson = _why_gradient(one, moment, findings)
        yield number, "gradient", f"{at}, {inputs} the gradient {amount}.{why}", fix, lesson, wrong

    same = f"{at}, the gradient was the same, but"
    for key, value in one.settings.items() if not is_made_up else ():
        values = {rank: step.settings.get(key, math.nan) for rank, step in moment.items()}
        name = key.partition(" ")[2]
        is_rate = name == "lr"
        if (is_rate or changed) and not all(math.isclose(it, value, rel_tol=_SETTING) for it in values.values()):
            theirs = wording.by_rank({rank: f"{it:.7g}" for rank, it in values.items()}, "has", "have")
            what = "the learning rate" if is_rate else f"`{name}`"
            message = f"{same} {what} was not. One rank alone has {value:.7g}; {theirs}."
            fix = (
                "Compute it from totals over all ranks, such as the samples of the whole job. If you scale it with the "
                "number of ranks on purpose, switch that off for this comparison."
            )
            yield number, "update", message, fix, "05_beyond_gradients", changed
    if changed:
        fix = "Build and load the optimizer alike on every rank, for any number of ranks."
        message = f"{same} the optimizer took another step. Its state or its settings differ."
        yield number, "update", message, fix, "07_debugging_desyncs", changed


def _rates(step: Step) -> dict[str, float]:
    return {key: value for key, value in step.settings.items() if key.partition(" ")[2] == "lr"}


def _steps_otherwise(step: Step, parameter: Parameter) -> bool:
    rounding = 2 * parameter.epsilon * parameter.weights.reference
    return not parameter.update.distance <= _precision(step, parameter) * parameter.update.reference + rounding


def _factor(wrong: Sequence[tuple[Parameter, float]], world_size: int) -> float | None:
    """Return the factor that turns one rank's gradient into this one, if there is one."""
    gaps = [parameter.gradient for parameter, _ in wrong]
    factor = sum(gap.dot for gap in gaps) / (sum(gap.reference * gap.reference for gap in gaps) or math.inf)
    if not 0 < factor < math.inf:
        return None
    if sum(math.prod(parameter.shape) for parameter, _ in wrong) == 1:  # any two numbers differ by a factor
        return factor if math.isclose(max(factor, 1 / factor), world_size, rel_tol=_FLOAT32) else None
    for gap, (_, tolerance) in zip(gaps, wrong, strict=True):
        rest = gap.own * gap.own - 2 * factor * gap.dot + (factor * gap.reference) ** 2
        if not rest <= (max(1, factor) * tolerance) ** 2:
            return None
    return factor


def _other_data(one: Step, moment: Moment) -> str:
    """Return how the inputs of the ranks differ from those of one rank, or nothing if they are the same."""
    precision = max(_FLOAT32, 8 * one.epsilon)
    for key, whole in one.batches.items():
        parts = [step.batches.get(key, ()) for step in moment.values()]
        pooled = [batch for part in parts for batch in part]
        is_shared = all(_are_same(whole, part, precision) for part in parts)  # as a mask or a position may be
        if pooled and not is_shared and not _are_same(whole, pooled, precision):
            model, counts = key.partition(" ")[0], [sum(it.count for it in batches) for batches in (pooled, whole)]
            if counts[0] != counts[1]:
                return f"{counts[0]:,} numbers went into {model}, in place of {counts[1]:,}"
            return f"the inputs of {model} had different values"
    return ""


def _are_same(these: Sequence[Batch], those: Sequence[Batch], precision: float) -> bool:
    """The order does not count. Rows are compared, unless the ranks have cut the rows themselves into parts."""
    count, squares = sum(it.count for it in these), sum(it.squares for it in these)
    if count != sum(it.count for it in those):
        return False
    size, both = math.sqrt(squares / count), [*these, *those]
    if len(widths := {batch.width for batch in both}) == 1 and all(batch.rows is not None for batch in both):
        mine, theirs = (sorted(row for batch in batches for row in batch.rows or ()) for batches in (these, those))
        tolerance = precision * size * math.sqrt(widths.pop())
        return all(abs(one - other) <= tolerance for one, other in zip(mine, theirs, strict=True))
    gap = sum(it.total for it in these) - sum(it.total for it in those)
    has_same_squares = math.isclose(squares, sum(it.squares for it in those), rel_tol=precision / 10)
    return has_same_squares and abs(gap) <= precision * size * count / 100


def _why_gradient(one: Step, moment: Moment, findings: Sequence[Finding]) -> tuple[str, str, str]:
    """Return the evidence, with a space before it, and a fix and a lesson."""
    across = zip(*([it.gradient for it in step.parameters or ()] for step in moment.values()), strict=True)
    if not all(step.is_finite for step in moment.values()):
        fix = "Look for a statistic of a rank's own samples that can be 0 or empty, such as a standard deviation."
        return " It is NaN or infinite.", fix, "05_beyond_gradients"
    if any(abs(gap.own - gaps[0].own) > 1e-3 * max(gap.own, gap.reference) for gaps in across for gap in gaps):
        fix = (
            "Compute the loss through the DDP wrapper, with every trained parameter inside it, and run the last "
            "backward outside no_sync(). Between backward and step, use only values that all ranks share."
        )
        return " The ranks' gradients also differ from each other.", fix, "04_two_network_ppo"
    for finding in findings:
        if finding.kind in ("copy-differs", "state-drifts", "buffer-overwritten", "no-gradient"):
            return f" The diagnosis has a warning that may explain it. {finding.message}", finding.fix, finding.lesson
    if any("hook" in step.layers for step in moment.values()):
        fix = "A hook that compresses gradients rounds them. Leave it out for this comparison."
        return " A communication hook has replaced DDP's averaging.", fix, "03_ddp_from_scratch"
    if "Dropout" in one.layers:
        fix = "Set the probability of dropout to 0 for this comparison."
        return " The model has dropout, whose random masks depend on the number of ranks.", fix, "03_ddp_from_scratch"
    if "BatchNorm" in one.layers:
        fix = "Use LayerNorm or SyncBatchNorm, or put BatchNorm into eval mode for this comparison."
        return " The model has BatchNorm, which sees only a rank's own samples.", fix, "08_buckets_and_syncbn"
    counts = {rank: sum(it.count for some in step.batches.values() for it in some) for rank, step in moment.items()}
    if len(set(counts.values())) > 1:
        fix = (
            "Divide each rank's sum of losses by the number of samples on all ranks, and multiply by the world size. "
            "If the loss is already right, check whether each rank normalises its advantages with its own mean."
        )
        return " The ranks had different numbers of samples. Is the loss a mean of means?", fix, "05_beyond_gradients"
    fix = (
        "Look in the loss for a number that depends on the ranks, such as an all-reduced sum that should be a "
        "mean, the count of a masked mean, or the mean and the deviation of the advantages. It must have the value "
        "that one process would get. Check too that actions, rewards and noise do not depend on the number of ranks, "
        "since only the model's inputs were compared."
    )
    return "", fix, "05_beyond_gradients"
