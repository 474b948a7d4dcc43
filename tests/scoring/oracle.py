"""The scores of logits, by their definitions and in float64."""

import numpy as np


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def nll(logits, targets):
    return -np.take_along_axis(log_softmax(logits), np.asarray(targets)[..., None], -1)[..., 0]


def kl(logits, base_logits):
    base = log_softmax(base_logits)
    return (np.exp(base) * (base - log_softmax(logits))).sum(-1)
