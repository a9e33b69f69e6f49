"""The figures and the report, on predictions that are made up."""

import base64
import html.parser
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics

from jmemlayer.trainers.online.metrics import Predictions
from jmemlayer.trainers.replay import report, tables
from jmemlayer.trainers.replay.delays import SECOND, Delays
from jmemlayer.trainers.replay.figures import Evaluated, Outcome, make_records
from jmemlayer.trainers.replay.systems import MAIN

HOSTILE = "<script>alert('$\\frac{')</script> & \"é\""


def made_up(size):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(size, 2)).astype(np.float32)
    labels = (rng.logistic(size=(size, 2)) < truth) & [True, False]
    ages = np.exp(rng.uniform(-2, 14, size))
    times = (1_700_000_000 + np.arange(size)) * SECOND
    events = Evaluated((HOSTILE, "never"), 2 * size, times, labels, ages, "arrival", ages < 60)
    outcomes = {}
    for system, age in zip(MAIN, (300, 1, 0), strict=True):
        found = ages >= age
        predictions = Predictions(truth, np.where(found[:, None], truth, 0), found)
        stale = np.stack([np.full(size, age), np.zeros(size)], axis=1)
        outcomes[system] = Outcome(predictions, found, stale, {"train": 1, "publish": 1})
    return events, outcomes, make_records(events, outcomes, Delays())


def ne(labels, logits, rate=None):
    baseline = metrics.log_loss(labels, np.full(len(labels), rate or labels.mean()))
    return metrics.log_loss(labels, expit(logits.astype(float))) / baseline


def test_each_figure_is_of_the_right_events():
    events, outcomes, records = made_up(4000)
    record, labels, ages = records["conventional"], events.labels[:, 0], events.item_ages
    ours, theirs = (outcomes[system].predictions.served_logits[:, 0] for system in MAIN[:2])
    hits, figures = ages >= 300, record["labels"][HOSTILE]
    assert (record["events"], record["evaluated_events"]) == (8000, 4000)
    assert record["coverage"] == record["hit_rate"] == hits.mean()
    assert figures["served_ne"] == pytest.approx(ne(labels, ours))
    assert figures["auc"] == pytest.approx(metrics.roc_auc_score(labels, ours))
    assert figures["calibration"] == pytest.approx(expit(ours).mean() / labels.mean())
    on_hits = metrics.roc_auc_score(labels[hits], ours[hits])
    assert figures["hits_only"]["auc"] == pytest.approx(on_hits)
    on_misses = ne(labels[~hits], ours[~hits], labels.mean())
    assert record["misses"]["served_ne"][HOSTILE] == pytest.approx(on_misses)
    assert record["fresh_items"]["hit_rate"] == hits[(ages >= 1) & (ages < 900)].mean()
    assert [span["hit_rate"] for span in record["by_item_age"]] == [0, 0, 1, 1, 1, 1, 1, 1]
    for spans in ("by_item_age", "over_time"):
        assert sum(span["events"] for span in record[spans]) == 4000
    assert record["staleness"]["seconds"] == {"median": 300, "p99": 300}

    versus = figures["versus"]["memory_layer"]
    excess = 100 * (ne(labels, ours) / ne(labels, theirs) - 1)
    assert versus["served_ne_percent"]["value"] == pytest.approx(excess)
    assert 0 < versus["served_ne_percent"]["interval"][0] < excess
    assert versus["served_ne_percent_on_shared_hits"] == {"value": 0, "interval": [0, 0]}
    assert "serves better" in tables.verdict(records, HOSTILE)
    assert "no NE" in tables.verdict(records, "never")


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize(("size", "plots"), [(1, 1), (8, 4), (1000, 4)])
def test_the_report_is_self_contained_and_text_stays_text(size, plots):
    records = json.loads(json.dumps(made_up(size)[2], allow_nan=False))
    page = Page(report.render(records, HOSTILE, [HOSTILE]))
    assert {f"Label: {HOSTILE}", f"Note: {HOSTILE}"} <= set(page.texts)
    assert not {tag for tag, _ in page.tags} & {"script", "link", "a", "iframe"}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == plots
    for source in sources:
        svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert ElementTree.fromstring(svg).tag.endswith("svg")
