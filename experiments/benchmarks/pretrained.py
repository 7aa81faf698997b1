"""Pretrained models, against batched plain PyTorch on the same weights, as variance × time."""

import resource
import subprocess
import sys
import time

import jax
import numpy as np
import pretrained_models as tasks
import torch
from timing import describe_machine, print_header, print_row

import dropreg

TOKENS_AT_ONCE, KEYS = 1024, [jax.random.key(seed) for seed in range(2)]


def plain(task: tasks.Task, masks: int, site: str | None = None) -> tuple[float, float, float]:
    """The penalty of one site or of all, its variance, and the seconds that it took."""
    model, x, y = task.model.eval(), task.x, task.y
    copies = max(TOKENS_AT_ONCE // x["input_ids"].numel(), 1)

    @torch.inference_mode()
    def losses(copies: int) -> torch.Tensor:
        z = model(**{name: torch.cat([value] * copies) for name, value in x.items()}).logits
        labels = torch.cat([y] * copies).flatten()
        terms = torch.nn.functional.cross_entropy(z.flatten(0, -2), labels, reduction="none")
        return terms.view(copies, len(y), -1).mean(2)

    clean = losses(1)
    for name, module in model.named_modules():
        module.training = site in (None, name)
    start = time.perf_counter()
    changes = torch.cat([losses(copies) for _ in range(masks // copies)]) - clean
    seconds = time.perf_counter() - start
    model.eval()
    return changes.mean().item(), changes.var(0).mean().item() / changes.numel(), seconds


def timed(job, *arguments, **options):
    start = time.perf_counter()
    result = jax.block_until_ready(job(*arguments, **options))
    return result, time.perf_counter() - start


def compare(name: str, task: tasks.Task, masks: int, target: str) -> None:
    def table(key: jax.Array) -> dropreg.Breakdown:
        return dropreg.by_layer(key, net, task.x, task.y, weights=task.weights)

    net, making = timed(dropreg.from_torch, task.model, loss="cross_entropy")
    first, cold = timed(table, KEYS[0])
    within = f"total ± {1.96 * first.total.stderr / abs(first.total.penalty):.0%}"
    within += f" of {first.total.penalty:.3f}"
    print_row(name, "first table", "180 s, ± 10%", f"{making + cold:.0f} s, {within}")

    # One plain run for each site, and one for all. The last is longer, and is then scaled down.
    truth, variance, seconds = plain(task, 8 * masks)
    runs = np.array([plain(task, masks, site) for site in first.sites])
    runs = np.vstack([runs, [truth, 8 * variance, seconds / 8]])
    tables, times = zip(*(timed(table, key) for key in KEYS[1:]), strict=True)
    rows = np.array([[row[:2] for row in (*each.sites.values(), each.total)] for each in tables])
    ours, theirs = (rows[..., 1] ** 2).mean(0) * np.mean(times), runs[:, 1] * runs[:, 2].sum()
    gains = f"{theirs.sum() / ours.sum():.0f}× summed over rows, {np.median(theirs / ours):.0f}×"
    print_row(
        name, "table", "20×", f"{gains} in the median row, {(theirs / ours).min():.1f}× at least"
    )
    errors = (rows[0, :, 0] - runs[:, 0]) / np.sqrt(rows[0, :, 1] ** 2 + runs[:, 1])
    print_row(
        name, "rows against PyTorch's", "about 1", f"{np.sqrt(np.mean(errors**2)):.2f} errors apart"
    )

    arguments = net, task.x, task.y
    found = [
        timed(dropreg.penalty.monte_carlo, key, *arguments, weights=task.weights) for key in KEYS
    ]
    cold, warm = found[0][1], np.mean([time for _, time in found[1:]])
    gain = variance * seconds / np.mean([estimate.stderr**2 for estimate, _ in found])
    print_row(
        name, "penalty", target, f"{gain / warm:.1f}× in {warm:.0f} s; {gain / cold:.1f}× cold"
    )


def peak_memory(rows: int) -> None:
    model, x, y, weights, _ = tasks.language_model("openai-community/gpt2", rows, 128)
    net = dropreg.from_torch(model, loss="cross_entropy")
    dropreg.by_layer(KEYS[0], net, x, y, weights=weights, num_samples=64 if rows < 8 else 8)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print_row("GPT-2", f"peak memory, {rows} rows of 128 tokens", "6 GB", f"{peak:.1f} GB")


if __name__ == "__main__":
    if sys.argv[1:]:
        peak_memory(int(sys.argv[1]))
        sys.exit()
    print(describe_machine("torch", "transformers"))
    print_header("model", "what", "target", "measured")
    for rows in 6, 18:
        subprocess.run([sys.executable, __file__, str(rows)], check=True)
    compare("DistilBERT", reviews := tasks.distilbert(), 64, "10×")
    compare("distilgpt2", tasks.language_model("distilbert/distilgpt2", 2, 32), 32, "3×")
    jax.clear_caches()
    own = reviews.model(**reviews.x).logits.argmax(1)
    compare("DistilBERT, on its own predictions", reviews._replace(y=own), 64, "10×")
