"""The gate's rule: whether a model is clearly worse than those that have been served."""

import json
import logging
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jmemlayer.storage.processes import Arrays
from jmemlayer.trainers.data.events import Events
from jmemlayer.trainers.online.metrics import Predictions, log_losses
from jmemlayer.trainers.online.state import prefixed, under
from jmemlayer.trainers.online.track_record import (
    BLOCK_EVENTS,
    BlockCutter,
    Blocks,
    Circumstances,
    Sample,
    Witnessed,
    divergence,
)

# A model is clearly worse once it loses this share of the served loss to a wrong overall rate, or
# to any cause. The second is looser, since a sound model also forgets.
_TOLERANCES = np.array([[0.025], [0.05]])
_SWINGS = 4  # The tolerances widen by this many times a label's usual swing.
_CHANCE = 8.0  # In nats. Luck seldom makes a sound model lose more, however rare the label.
# Where items go stale, as in news, a sound model scores past events ever worse. So while fresh
# events look normal, the tolerances widen by this much for each block since the last check.
_AGEING = 0.05
_UNUSUAL = 1.1  # Fresh events' loss, over what it was, that is not normal.
_SPIKE = 2.0  # Fresh events' loss, over what it was, that shows a fault between two checks.
_RECOVERED = 1.04  # Fresh events' NE, over what it was, at which a model is as good as before.

# In blocks of events.
_FIRST = 20  # Until then there is no good model to protect.
_QUARANTINE = 8  # The latest events judge nothing, since they may be the fault.
_PAST = 256
_RENEWAL = 512  # The sample is drawn anew at least this often.
_HABIT = 80  # While events look unusual, what is tolerated adapts over about this long.
_LEAST_RECOVERY, _RECOVERY = 4, 20
_LASTING = 4 * _RECOVERY
_PATIENCE = 800

# The logits and `found` that the candidate gives the events of a sample.
type Scorer = Callable[[Sample], tuple[np.ndarray, np.ndarray]]

_LOG = logging.getLogger("jmemlayer")


class Judge:
    """Holds the evidence from before the last good model apart from what has come since."""

    def __init__(self, labels: Sequence[str], features: Sequence[str]) -> None:
        self._labels, self._features = labels, features
        self.objection: str | None = None
        self.closures = 0
        self._seen, self._passed_at, self._renew_at = 0, 0, _FIRST * BLOCK_EVENTS
        self.sample = self._newcomers = Sample.empty(len(labels), features)
        # Sampling has a fixed cost, so it is put off until the newcomers are needed.
        self._unsampled: list[Witnessed] = []
        self._sampled = 0
        self._past = self._since = Blocks(np.zeros((0, 2, len(labels))))
        self._cutter = BlockCutter(len(labels))
        self._usual: np.ndarray | None = np.zeros((2, len(labels)))

    @property
    def events_held_back(self) -> int:
        """Those that were trained on after the last model that passed, if the gate is closed."""
        return self._seen - self._passed_at if self.objection else 0

    def add(
        self, events: Events, predictions: Predictions, circumstances: Circumstances | None = None
    ) -> None:
        """Takes the next events that were trained on."""
        blocks = self._cutter.cut(events.labels, predictions.served_logits)
        self._since = (self._since + blocks)[-_RENEWAL:]
        self._seen += len(events)
        circumstances = circumstances or Circumstances.none(len(events))
        self._unsampled.append(Witnessed(events, predictions, circumstances))
        if self._seen - self._sampled > _RENEWAL * BLOCK_EVENTS or len(self._unsampled) > _RENEWAL:
            self._take_newcomers()

    def verdict(self, score: Scorer) -> bool | str:
        """A `Streamer`'s check of the model that `score` runs."""
        objection = self._examine(*score(self.sample)) if len(self.sample) else None
        if self.objection is None:
            self.objection = objection or self._examine_spike()
            self.closures += bool(self.objection)
        elif objection is None and self._has_recovered():
            self._reopen(0)
        elif self._change_has_lasted():
            _LOG.warning("The events have changed for good, so they now set the gate's standard.")
            self.sample, self._past = self.sample[np.arange(0)], self._past[:0]
            self._reopen(_LASTING)
        if self.objection is None:
            self._passed_at = self._seen
            if self._seen >= self._renew_at:
                self._renew()
                self._usual = self._measure(*score(self.sample))[0] if len(self.sample) else None
        return self.objection or True

    def get_state(self) -> Arrays:
        self._take_newcomers()
        counts = [self.objection, self.closures, self._seen, self._passed_at, self._renew_at]
        return {
            "counts": np.array(json.dumps(counts)),
            "usual": np.zeros((2, len(self._labels))) if self._usual is None else self._usual,
            "past": self._past.sums,
            "since": self._since.sums,
            "rest": self._cutter.rest,
            **prefixed("sample", self.sample.to_arrays()),
            **prefixed("newcomers", self._newcomers.to_arrays()),
        }

    def set_state(self, state: Arrays, inherited: bool = False) -> None:
        """An `inherited` state is another run's, whose catalogue and columns may differ."""
        counts = json.loads(str(state["counts"]))
        self.objection, self.closures, self._seen, self._passed_at, self._renew_at = counts
        self._sampled = self._seen
        self._usual, self._cutter.rest = state["usual"], state["rest"]
        self._past, self._since = Blocks(state["past"]), Blocks(state["since"])
        self.sample = Sample.from_arrays(under("sample", state), self._features)
        self._newcomers = Sample.from_arrays(under("newcomers", state), self._features)
        if inherited:
            self.closures = int(bool(self.objection))
            self._usual = self._usual if self.objection else None

    def _examine(self, logits: np.ndarray, found: np.ndarray) -> str | None:
        """Compares a candidate's scores for the sample with those that were served."""
        if not np.isfinite(logits).all():
            return "the model's scores are not finite"
        excess, served, rate, predicted = self._measure(logits, found)
        usual = excess if self._usual is None else self._usual
        limit = usual + _TOLERANCES + _SWINGS * self._past.swing + _CHANCE / served
        unchecked = (self._seen - self._passed_at) / BLOCK_EVENTS
        calm = self.objection is None and self._events_look_normal()
        over = excess - limit - calm * _AGEING * unchecked
        if over.max() <= 0:
            if self.objection is None:
                self._usual = usual + (1 if calm else min(1, unchecked / _HABIT)) * (excess - usual)
            return None
        worst = int(over.max(axis=0).argmax())
        if over[0, worst] > 0:
            return (
                f"the model predicts {self._labels[worst]!r} for {predicted[worst]:.1%} of past"
                f" events, and it was true for {rate[worst]:.1%}"
            )
        return (
            f"the model's loss for {self._labels[worst]!r} on past events is"
            f" {excess[1, worst]:.0%} above that of the scores that were served"
        )

    def _measure(self, logits: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, ...]:
        """By label: both kinds of excess, the served loss, and the true and the predicted rate."""
        # It is no fault of the model that an item has retired.
        fair = np.flatnonzero(found | ~self.sample.found)
        labels = self.sample.events.labels.T.take(fair, axis=1)
        both = np.stack([each.T.take(fair, axis=1) for each in (logits, self.sample.logits)])
        count = max(len(fair), 1)
        rate, predicted = (
            labels.sum(axis=1) / count,
            (1 + np.tanh(both / 2)).sum(axis=2) / (2 * count),
        )
        losses = log_losses(labels, both).sum(axis=2)
        costs = np.stack([count * divergence(rate, predicted), losses], axis=1)
        served = np.maximum(losses[1], 1)
        return np.maximum(costs[0] - costs[1], 0) / served, served, rate, predicted[0]

    def _events_look_normal(self) -> bool:
        """Whether no stretch of recent events stands out, by a label's rate or by its loss."""
        past, unchecked = self._past, (self._seen - self._passed_at) // BLOCK_EVENTS
        recent = self._since[-unchecked - _RECOVERY :]
        for size in (size for size in (1, _LEAST_RECOVERY, _RECOVERY) if size <= len(recent)):
            positives, loss = (
                sliding_window_view(recent.sums, size, axis=0).sum(axis=-1).swapaxes(0, 1)
            )
            events, share = size * BLOCK_EVENTS, size / len(past)
            surprise = events * divergence(positives / events, past.rate)
            margin = _SWINGS * past.swing
            if (surprise > share * past.entropy * (_TOLERANCES[0] + margin) + _CHANCE).any():
                return False
            # A rare outcome costs much, so a few more of them move the loss far.
            rarity = -np.log(np.maximum(np.minimum(past.rate, 1 - past.rate), 1 / past.events))
            luck = np.sqrt(2 * _CHANCE * share * past.loss * rarity) + _CHANCE
            if (loss > share * past.loss * (_UNUSUAL + margin) + luck).any():
                return False
        return True

    def _examine_spike(self) -> str | None:
        """Between two checks a model may be ruined, and heal enough to pass on past events."""
        unchecked = (self._seen - self._passed_at) // BLOCK_EVENTS
        losses = self._since[-unchecked - _LEAST_RECOVERY :].sums[:, 1].sum(axis=1)
        if not len(self._past) or len(losses) < _LEAST_RECOVERY:
            return None
        peak = np.convolve(losses, np.ones(_LEAST_RECOVERY), "valid").max()
        usual = _LEAST_RECOVERY * self._past.loss.sum() / len(self._past)
        if peak <= (_SPIKE + _SWINGS * self._past.swing.max()) * usual + _SWINGS * _CHANCE:
            return None
        if self._has_recovered():
            self._reopen(0)
            return None
        return f"the loss on fresh events reached {peak / max(usual, 1):.0f} times its usual level"

    def _has_recovered(self) -> bool:
        """Past events flatter a model that has learned from them, so fresh ones decide."""
        recent = self._since[-_RECOVERY:]
        return len(recent) >= _LEAST_RECOVERY and _is_within(recent, self._past.ne)

    def _change_has_lasted(self) -> bool:
        """Whether the model has long done well on events that are unlike those of the past."""
        # Blocks from before the gate closed are sound, and would vouch for a short burst.
        if min(len(self._since), self.events_held_back // BLOCK_EVENTS) < _LASTING:
            return False
        lasting, past = self._since[-_LASTING:], self._past
        parts = [lasting[at : at + _RECOVERY] for at in range(0, _LASTING, _RECOVERY)]
        surprises = np.array([part.events * divergence(part.rate, past.rate) for part in parts])
        # No audience answers the same way every time, so that is a fault however long it lasts.
        if ((np.array([part.rate for part in parts]) % 1 == 0) & (surprises > _CHANCE)).any():
            return False
        usual = past.entropy * _RECOVERY / len(past) * (_TOLERANCES[0] / 2 + past.swing)
        rate_changed = (surprises > usual + _CHANCE).all(axis=0).any()
        # Under another rate, NE is not what it was. The model need only beat a constant.
        lenient = rate_changed or self.events_held_back >= _PATIENCE * BLOCK_EVENTS
        return all(_is_within(part, np.maximum(past.ne, float(lenient))) for part in parts)

    def _reopen(self, blocks: int) -> None:
        """Forgets what came while it was closed, but for the last `blocks`."""
        self._take_newcomers()
        recent = self._newcomers.position >= self._seen - blocks * BLOCK_EVENTS
        self._newcomers = self._newcomers[np.flatnonzero(recent)]
        self._since = self._since[len(self._since) - blocks :]
        self.objection, self._renew_at = None, self._seen

    def _renew(self) -> None:
        """Moves what has come through the quarantine into the evidence."""
        self._take_newcomers()
        cleared = self._newcomers.position < self._seen - _QUARANTINE * BLOCK_EVENTS
        self.sample = self.sample.joined(self._newcomers[np.flatnonzero(cleared)])
        self._newcomers = self._newcomers[np.flatnonzero(~cleared)]
        self._past = (self._past + self._since[:-_QUARANTINE])[-_PAST:]
        self._since = self._since[-_QUARANTINE:]
        self._renew_at = self._seen + min(self._seen // 4, _RENEWAL * BLOCK_EVENTS)

    def _take_newcomers(self) -> None:
        if self._unsampled:
            self._newcomers = self._newcomers.joined(Sample.of(self._unsampled, self._sampled))
            self._unsampled, self._sampled = [], self._seen


def _is_within(blocks: Blocks, ne: np.ndarray) -> bool:
    return bool((blocks.loss <= _RECOVERED * ne * blocks.entropy + _CHANCE).all())
