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
from jmemlayer.trainers.replay import report, verdict
from jmemlayer.trainers.replay.delays import SECOND, Delays
from jmemlayer.trainers.replay.figures import make_records
from jmemlayer.trainers.replay.outcomes import Cost, Evaluated, Lists, Outcome
from jmemlayer.trainers.replay.systems import MAIN

HOSTILE = "<script>alert('$\\frac{')</script> & \"é\""


COSTS = Cost(2, 8, 0, 0), Cost(6, 1, 0, 0), Cost(2, 0, 0, 0)


def made_up(size, lists=False):
    """Each system is right about an item from the age of 300, 1 or 0 seconds."""
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(size, 2)).astype(np.float32)
    labels = (rng.logistic(size=(size, 2)) < truth) & [True, False]
    ages, items = np.exp(rng.uniform(-2, 14, size)), rng.integers(14, size=size)
    times, names = (1_700_000_000 + np.arange(size)) * SECOND, (HOSTILE, "never")
    events = Evaluated(
        names, 2 * size + 6 * lists, times, labels, items, ages, "arrival", ages < 60
    )
    outcomes = {}
    for system, age, cost in zip(MAIN, (300, 1, 0), COSTS, strict=True):
        found = ages >= age
        answers = Predictions(truth, np.where(found[:, None], truth, 0), found)
        if lists:
            answers = Lists(np.where(found[:, None], np.arange(10), -1), found)
        stale = np.stack([np.full(size, age), np.zeros(size)], axis=1)
        outcomes[system] = Outcome(answers, found, stale, cost)
    return events, outcomes, make_records(events, outcomes, Delays())


def said(records):
    return " ".join(" ".join(finding) for finding in verdict.findings(records))


def ne(labels, logits, rate=None):
    baseline = metrics.log_loss(labels, np.full(len(labels), rate or labels.mean()))
    return metrics.log_loss(labels, expit(logits.astype(float))) / baseline


def test_each_figure_is_of_the_right_events():
    events, outcomes, records = made_up(4000)
    record, labels, ages = records["conventional"], events.labels[:, 0], events.item_ages
    ours, theirs = (outcomes[system].answers.served_logits[:, 0] for system in MAIN[:2])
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
    young = 100 * (ne(labels[~hits], ours[~hits]) / ne(labels[~hits], theirs[~hits]) - 1)
    on_new_items = record["new_items"]["versus"]["memory_layer"]["served_ne_percent"][HOSTILE]
    assert on_new_items["value"] == pytest.approx(young)
    for sentence in (
        f"predicts {HOSTILE} better than a conventional cache",
        f"prediction error is {excess:.2f}% higher",
        "It gains on new items. It makes no clear difference on older ones.",
        "never cannot be judged",
        "takes 30% less compute",
    ):
        assert sentence in said(records)


def test_recall_and_mrr_are_of_the_right_events():
    events, _, records = made_up(4000, lists=True)
    ages, listed = events.item_ages, events.items < 10
    theirs, ours, _ = records.values()
    hits = listed & (ages >= 1)
    assert (ours["evaluated_events"], ours["repeated_events"]) == (4000, 3)
    assert ours["recall_at_10"] == hits.mean()
    assert ours["mrr"] == pytest.approx(sum(1 / (item + 1) for item in events.items[hits]) / 4000)
    low, high = ours["recall_at_10_interval"]
    assert high - low == pytest.approx(4 * hits.std() / 4000**0.5, rel=0.4)
    assert ours["new_items"].items() <= ours["by_item_age"][0].items()
    assert ours["new_items"]["recall_at_10"] == hits[ages < 300].mean()
    assert theirs["new_items"]["recall_at_10"] == 0

    lead, gained = ours["versus"]["conventional"]["recall_at_10"], hits & (ages < 300)
    assert (
        lead["value"] == gained.mean() == -theirs["versus"]["memory_layer"]["recall_at_10"]["value"]
    )
    assert 0 < lead["interval"][0] < lead["value"] < lead["interval"][1]
    assert ours["older_items"]["versus"]["conventional"]["mrr"] == {"value": 0, "interval": [0, 0]}
    assert "recommends better than" in said(records)
    assert f"{hits[ages < 300].mean():.1%} against 0.0%, too large a" in said(records)


def test_a_loss_is_called_a_loss():
    events, outcomes, _ = made_up(4000, lists=True)
    swapped = dict(zip([MAIN[1], MAIN[0], MAIN[2]], outcomes.values(), strict=True))
    text = said(make_records(events, swapped, Delays()))
    assert all(words in text for words in ("recommends worse", "It loses on new", "43% more"))


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize(
    ("size", "lists", "plots"), [(1, False, 1), (8, False, 4), (1, True, 3), (1000, True, 3)]
)
def test_the_report_is_self_contained_and_text_stays_text(size, lists, plots):
    records = json.loads(json.dumps(made_up(size, lists)[2], allow_nan=False))
    page = Page(report.render(records, HOSTILE, [HOSTILE]))
    assert f"Note: {HOSTILE}" in page.texts and (lists or f"Label: {HOSTILE}" in page.texts)
    assert not {tag for tag, _ in page.tags} & {"script", "link", "a", "iframe"}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == plots
    for source in sources:
        svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert ElementTree.fromstring(svg).tag.endswith("svg")
