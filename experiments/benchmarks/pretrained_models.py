"""Pretrained models from Hugging Face, each with a few inputs, labels and weights.

The sentences and the passage were written for this file, and the sentences are model-labelled. The
photographs ship with scikit-learn and Matplotlib, and are labelled by the model under test.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

REVIEWS = {
    "A warm, funny story told with real affection for its characters.": 1,
    "The jokes land with a thud and the leads look bored.": 0,
    "Slow at first, but the last half hour is worth the wait.": 1,
    "It wants to be profound and settles for being loud.": 0,
    "Nothing here is new, yet somehow it all works.": 1,
    "Handsome to look at and impossible to care about.": 0,
    "I went in expecting little and came out grinning.": 1,
    "A fine short film stretched to feature length.": 0,
}
PASSAGE = """The lighthouse on the northern cape was built in 1874, after three ships had been \
lost in a single winter. For ninety years it was kept by members of one family, who climbed the \
stairs every four hours to wind the clockwork that turned the lamp. Supplies came by boat once a \
month when the weather allowed, and the children were taught at the kitchen table. In 1964 the \
light was made automatic and the last keeper moved inland, where he said that he could not sleep \
without the sound of the sea. The buildings stood empty until a group of volunteers raised the \
money to mend the roof. Today the cottage is a small museum, open from May to September.

Bread needs only flour, water, salt and time, but each of them matters. The proteins in the flour \
take up water and link into a net, which traps the gas that the yeast gives off. Salt tightens \
that net and slows the yeast down. A dough that rises overnight in a cold room develops more \
flavour than one that is hurried along beside the stove, because bacteria have longer to make \
their acids. In the oven the gas expands, the starch sets, and the surface dries and browns. Most \
beginners add too much flour, since a wet dough is hard to handle, and then wonder why the loaf is \
heavy. The cure is to wet your hands, fold the dough a few times, and leave it alone.

Shares in the company fell by six percent on Thursday after it warned that profits would be lower \
than expected. The chief executive blamed rising costs for steel and shipping, and said that two \
factories would close by the end of next year. Union leaders, who learned of the plan from the \
newspapers, have asked for an urgent meeting with the board."""


class Task(NamedTuple):
    """`weights` makes the result a mean over tokens, and `keep` replaces the model's own rates."""

    model: Any
    x: dict[str, torch.Tensor]
    y: torch.Tensor
    weights: np.ndarray | None = None
    keep: float | None = None


def distilbert() -> Task:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    x = tokenizer(list(REVIEWS), padding=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return Task(model, dict(x), torch.tensor(list(REVIEWS.values())))


def language_model(name: str, rows: int, length: int) -> Task:
    """On evenly spaced windows of the passage."""
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(PASSAGE)["input_ids"])
    starts = np.linspace(0, len(tokens) - length - 1, rows).astype(int)
    windows = torch.stack([tokens[start : start + length + 1] for start in starts])
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return Task(model, {"input_ids": windows[:, :-1]}, windows[:, 1:], np.ones((rows, length)))


def vit() -> Task:
    """It was trained without dropout, so it is asked what a keep of 0.9 would add."""
    from matplotlib import cbook
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photographs = [Image.fromarray(each) for each in load_sample_images().images]
    photographs.append(Image.open(cbook.get_sample_data("grace_hopper.jpg")))
    pixels = np.stack([each.resize((224, 224), Image.Resampling.BILINEAR) for each in photographs])
    x = {"pixel_values": torch.tensor(pixels / 127.5 - 1, dtype=torch.float32).permute(0, 3, 1, 2)}
    name = "google/vit-base-patch16-224"
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    with torch.no_grad():
        return Task(model, x, model(**x).logits.argmax(1), keep=0.9)
