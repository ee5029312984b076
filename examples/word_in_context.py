"""Plots how the vector of one word differs between contexts, layer by layer. Needs matplotlib.

python examples/word_in_context.py sentence-transformers/all-MiniLM-L6-v2 bank.png
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

import pretrain

WORD = "bank"
SENSES = {
    "money": [
        "She paid the cheque into the bank on Monday.",
        "The bank refused to lend him any more.",
        "Robbers emptied the bank before the alarm rang.",
        "My bank charges a fee for each transfer.",
    ],
    "river": [
        "We had lunch on the bank of the river.",
        "The far bank was thick with reeds and willows.",
        "An otter slid down the muddy bank into the water.",
        "The flood washed the grassy bank away.",
    ],
}

model, picture = pretrain.load(sys.argv[1]), sys.argv[2]
texts = [text for sentences in SENSES.values() for text in sentences]
senses = np.array([sense for sense, sentences in SENSES.items() for _ in sentences])


def vector_of_word(text, embedded):
    """The mean over the tokens that spell it."""
    start, (first, last) = text.index(WORD), np.transpose(embedded["offsets"])
    return embedded["vectors"][(last > start) & (first < start + len(WORD))].mean(0)


depth = model.recipe.model.layers
figure, plots = plt.subplots(1, 3, figsize=(12, 4), sharex=True, sharey=True, layout="constrained")
for layer, plot in zip((0, depth // 2, depth), plots, strict=True):
    embedded = pretrain.embed(model, texts, pooling="none", layer=layer, normalise=True)
    vectors = np.stack(list(map(vector_of_word, texts, embedded)))
    left, sizes, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    points = left[:, :2] * sizes[:2]
    for sense, mark in zip(SENSES, "ox", strict=True):
        plot.scatter(*points[senses == sense].T, label=sense, marker=mark, s=70, linewidths=2)
    title = f"Layer {layer}" if layer else "Embeddings: the same place, the same point"
    plot.set(title=title, xlabel="First principal component")
plots[0].set_ylabel("Second principal component")
figure.legend(*plots[0].get_legend_handles_labels(), title="Sense", loc="outside right center")
figure.suptitle(f'"{WORD}" in eight sentences')
figure.savefig(picture)
