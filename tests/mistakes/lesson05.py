OWN_KL = '(log_ratio.exp() - 1 - log_ratio)[batch["valid"]].mean()'
AVERAGE = "dist.all_reduce(kl)\n        kl /= dist.get_world_size()"

MISTAKES = {
    "05_moments": [
        ("(variance + (mean - new_mean).square())", "variance", "too small"),
        (
            "(samples - new_mean).square().sum(0)",
            "(samples.square() - 2 * samples * new_mean + new_mean**2).sum(0)",
            "before you square",
        ),
        ("samples = samples.double()", "pass", "Convert the samples"),
    ],
    "05_early_stop": [
        ("count * dist.get_world_size()", "count", "half the length"),
        ('masked_mean(log_ratio.exp() - 1 - log_ratio, batch["valid"])', OWN_KL, "mean of the ranks' means"),
        (AVERAGE, f"kl = {OWN_KL}\n        dist.all_reduce(kl, dist.ReduceOp.MAX)", "largest of the ranks'"),
        (AVERAGE, "dist.all_reduce(kl, dist.ReduceOp.MAX)", "largest of the ranks'"),
        (AVERAGE, "dist.all_reduce(kl, dist.ReduceOp.MIN)", "smallest of the ranks'"),
        (AVERAGE, f"kl = {OWN_KL}\n        dist.broadcast(kl, 0)", "rank 0's KL"),
        (AVERAGE, "dist.broadcast(kl, 0)", "rank 0's KL"),
        (AVERAGE, "dist.all_reduce(kl)", "never divide"),
    ],
}
