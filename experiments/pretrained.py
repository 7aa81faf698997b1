"""Dropout against L2, by layer, in three pretrained models. It prints Markdown."""

import argparse
from functools import partial
from pathlib import Path

import jax
from benchmarks import pretrained_models as tasks

import dropreg

TASKS = {
    "distilbert": (
        "DistilBERT, fine-tuned on SST-2",
        "Eight model-labelled sentences, at the model's own rates. The loss is for each sentence.",
        tasks.distilbert,
    ),
    "gpt2": (
        "GPT-2",
        "Three passages of 128 tokens, at the model's own rates. The loss is for each token.",
        partial(tasks.language_model, "openai-community/gpt2", 3, 128),
    ),
    "vit": (
        "ViT-B/16, fine-tuned on ImageNet",
        "Three photographs from scikit-learn and Matplotlib, against the model's own predictions. "
        "It has no dropout of its own, so every site is given a keep of 0.9.",
        tasks.vit,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--figures", type=Path, default=Path(), help="the folder for pictures")
    options = parser.parse_args()
    print("# Dropout against L2 in pretrained models")
    for name in options.models:
        title, data, load = TASKS[name]
        model, x, y, weights, keep = load()
        net = dropreg.from_torch(model, loss="cross_entropy")
        table = dropreg.by_layer(jax.random.key(0), net, x, y, weights=weights, keep=keep)
        table.figure().savefig(options.figures / f"{name}.png")
        print(f"\n## {title}\n\n{data}\n\n![The table below, drawn]({name}.png)")
        for heading, rows in ("By kind", table.group("kind")), ("By site", table):
            print(f"\n{heading}:\n\n```text\n{rows}\n```", flush=True)


if __name__ == "__main__":
    main()
