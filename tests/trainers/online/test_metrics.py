import jax
import numpy as np
import pytest

from jmemlayer.trainers.online.metrics import Predictions, Scorecard


def normalized_entropy(labels, logits):
    def log_loss(p):
        return -np.mean(labels * np.log(p) + (1 - labels) * np.log(1 - p))

    return log_loss(1 / (1 + np.exp(-logits))) / log_loss(labels.mean())


def test_figures_cover_the_events_from_the_start_position():
    rng = np.random.default_rng(0)
    labels = rng.random((101, 2)) < [0.3, 0]
    predictions = Predictions(*rng.normal(size=(2, 101, 2)), rng.random(101) < 0.8)
    scorecard = Scorecard(["click", "never"], start=50)
    for rows in np.array_split(np.arange(101), 3):
        scorecard.add(labels[rows], jax.tree.map(lambda x, rows=rows: x[rows], predictions))
    metrics = scorecard.to_json()

    y, found = labels[50:, 0], predictions.found[50:]
    train, served = (logits[50:, 0] for logits in predictions[:2])
    click = metrics["labels"]["click"]
    assert (metrics["events"], metrics["coverage"], metrics["hit_rate"]) == (101, 1, found.mean())
    assert click["train_ne"] == pytest.approx(normalized_entropy(y, train))
    assert click["served_ne"] == pytest.approx(normalized_entropy(y, served))
    assert click["gap_percent"] == pytest.approx(100 * (click["served_ne"] / click["train_ne"] - 1))
    on_hits = normalized_entropy(y[found], served[found])
    assert click["hits_only"]["served_ne"] == pytest.approx(on_hits)
    assert metrics["labels"]["never"]["served_ne"] is None


def test_a_score_that_is_not_finite_is_not_coverage():
    scorecard = Scorecard(["click"], start=0)
    logits = np.array([[0.0], [np.nan]])
    scorecard.add(np.ones((2, 1), bool), Predictions(logits, logits, np.ones(2, bool)))
    assert scorecard.to_json()["coverage"] == 0.5
