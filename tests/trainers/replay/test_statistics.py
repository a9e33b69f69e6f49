import numpy as np
import pytest
from scipy import signal, stats
from sklearn import metrics

from jmemlayer.trainers.online.metrics import log_losses
from jmemlayer.trainers.replay import statistics


def test_ne_and_auc_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    logits = rng.normal(-1, 2, 5000).round(1)  # With many ties.
    labels, kept = rng.logistic(size=5000) < logits, rng.random(5000) < 0.5
    loss = metrics.log_loss(labels, stats.logistic.cdf(logits))
    baseline = metrics.log_loss(labels, np.full(5000, labels.mean()))
    ne = statistics.normalized_entropy(labels, log_losses(labels, logits))
    assert ne(np.ones(5000, bool)) == pytest.approx(loss / baseline)
    expected = metrics.roc_auc_score(labels[kept], logits[kept])
    assert statistics.auc(labels, logits)(kept) == pytest.approx(expected)


@pytest.mark.parametrize("labels", [[], [True, True], [False]])
def test_a_constant_label_has_no_figures(labels):
    labels, kept = np.array(labels, bool), np.ones(len(labels), bool)
    assert statistics.normalized_entropy(labels, np.ones(len(labels)))(kept) is None
    auc = statistics.estimate(statistics.auc(labels, np.zeros(len(labels))), kept)
    assert auc == {"value": None, "interval": None}


def test_the_interval_of_a_mean_is_the_t_interval_of_its_blocks():
    values = np.random.default_rng(0).normal(size=(statistics.BLOCKS, 50))
    flat = values.ravel()
    found = statistics.estimate(lambda kept: flat[kept].mean(), np.ones(len(flat), bool))
    expected = stats.ttest_1samp(values.mean(axis=1), 0).confidence_interval()
    assert found["interval"] == pytest.approx(list(expected), abs=1e-5)


def test_intervals_cover_the_truth_when_events_depend_on_their_neighbours():
    rng, covered, widths = np.random.default_rng(0), [], []
    for _ in range(400):
        shared = rng.exponential(size=4000)
        # As independent events, these would get an interval six times too narrow.
        drift = signal.lfilter([0.01], [1, -0.95], rng.normal(size=4000))
        excess = statistics.excess_percent(1.02 * shared + drift, shared)
        low, high = statistics.estimate(excess, np.ones(4000, bool))["interval"]
        covered.append(low < 2 < high)
        widths.append(high - low)
    assert 0.91 < np.mean(covered) < 0.98
    assert np.mean(widths) < 2  # Unpaired, the shared noise alone would make it 9.
