"""A tiny NLI model, which tests use in place of the default judge."""

from support import tiny

LABELS = {0: "entailment", 1: "not_entailment"}


def model():
    return tiny.classifier("bert", num_labels=2, id2label=LABELS, max_position_embeddings=512)


def save(folder):
    return tiny.save(model(), folder, template=None)
