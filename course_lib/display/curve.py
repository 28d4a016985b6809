"""The learning curve, for a notebook and for the trainer's folder. Does not import IPython."""

from matplotlib.figure import Figure


def learning_curve(metrics: dict[str, list[float]], evaluations: dict[str, list[float]] | None = None) -> Figure:
    """Draw the columns of a metrics.csv, and of an evaluations.csv if there is one."""
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(*_points(metrics), label="training, last 100 episodes")
    axes.set(xlabel="environment steps, all ranks together (thousands)", ylabel="mean return, last 100 episodes")
    if evaluations:
        axes.plot(*_points(evaluations), "o", label="validation, likeliest actions")
        axes.set(ylabel="mean return")
        axes.legend()
    if not metrics:
        axes.set(xticks=[], yticks=[], title="Waiting for the first update")
    return figure


def _points(columns: dict[str, list[float]]) -> tuple[list[float], list[float]]:
    return [steps / 1000 for steps in columns.get("steps", [])], columns.get("return_mean", [])
