"""A plain online logistic regression, which the ranker must beat on the public logs."""

import numpy as np
import pyarrow.csv

from support.known_logs import ne


def logistic_regression_ne(events, time, item, label, columns, items):
    """The NE over the second half, at the best of three learning rates.

    It has a weight for each value of each column, and scores each batch of 256 before Adagrad
    learns from it.

    Args:
        events, items: CSV files, which are joined on the column `item`.
        time: The column that orders the events.
        label: The column that is 1 for a positive.
        columns: The features, from either file.
    """
    log, listed = map(pyarrow.csv.read_csv, (events, items))
    wanted = [item, *(name for name in columns if name not in log.column_names)]
    log = log.join(listed.select(wanted), item, use_threads=False).sort_by(time)
    codes = np.zeros((len(log), 1 + len(columns)), int)  # The first is the bias.
    for number, name in enumerate(columns, 1):
        values = np.unique(log[name].to_numpy().astype(str), return_inverse=True)[1]
        codes[:, number] = values + codes.max() + 1
    labels, half = log[label].to_numpy() == 1, len(log) // 2
    return min(ne(_fit(codes, labels, rate)[half:], labels[half:]) for rate in (0.1, 0.2, 0.3))


def _fit(codes, labels, rate):
    weights, squares = np.zeros(codes.max() + 1), np.full(codes.max() + 1, 0.1)
    logits = np.zeros(len(labels))
    for batch in (slice(start, start + 256) for start in range(0, len(labels), 256)):
        logits[batch] = weights[codes[batch]].sum(axis=1)
        errors = 1 / (1 + np.exp(-logits[batch])) - labels[batch]
        touched, places = np.unique(codes[batch].ravel(), return_inverse=True)
        errors = errors.repeat(codes.shape[1])
        gradient = np.bincount(places, errors)
        squares[touched] += np.bincount(places, errors**2)
        weights[touched] -= rate * gradient / np.sqrt(squares[touched])
    return logits
