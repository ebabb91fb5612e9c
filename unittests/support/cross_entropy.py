"""The cross-entropy of rows of logits, in float64 NumPy."""

import numpy as np


def losses_and_slopes(logits, labels, smoothing=0.0):
    """Each row's loss, and its gradient. Rows with a negative label have neither."""
    shifted = logits - logits.max(-1, keepdims=True, initial=-np.inf)
    logs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    classes, counts = logits.shape[-1], labels[..., None] >= 0
    target = (np.arange(classes) == labels[..., None]) * (1 - smoothing) + smoothing / classes
    losses = -(target * np.where(target > 0, logs, 0) * counts).sum(-1)
    return losses, (np.exp(logs) - target) * counts
