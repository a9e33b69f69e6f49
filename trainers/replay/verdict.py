"""The findings in plain sentences: what is gained, on which events, and how sure that is."""

from collections.abc import Iterator, Mapping

from jmemlayer.trainers.replay.quality import Record
from jmemlayer.trainers.replay.systems import CONVENTIONAL, MEMORY_LAYER, UPPER_BOUND

_TOO_SHORT = "The log is too short to tell the systems apart."
_NEW = "items under five minutes old"
_PARTS = ("new_items", "older_items")


def findings(records: Mapping[str, Record]) -> list[tuple[str, str]]:
    """Returns paragraphs, each as its conclusion and the evidence for that."""
    ours = records[MEMORY_LAYER]
    if "labels" in ours:
        quality = [each for label in ours["labels"] for each in _of_label(records, label)]
    else:
        quality = list(_of_lists(records))
    return [*quality, *_of_compute(records)]


def _of_lists(records: Mapping[str, Record]) -> Iterator[tuple[str, str]]:
    ours, theirs = records[MEMORY_LAYER], records[CONVENTIONAL]
    gain = ours["versus"][CONVENTIONAL]["recall_at_10"]
    evidence = (
        "The item that a user went on to choose was among the memory layer's ten recommendations"
        f" {ours['recall_at_10']:.1%} of the time, against {theirs['recall_at_10']:.1%} for the"
        " conventional cache."
    )
    if gain["interval"] is None:
        yield _TOO_SHORT, evidence
        return
    low, high = (f"{1000 * bound:+z.1f}" for bound in gain["interval"])
    yield (
        _conclusion(gain, "recommends"),
        f"{evidence} In every 1,000 choices, that is a difference of {1000 * gain['value']:+z.1f}."
        f" With 95% confidence it is between {low} and {high}, {_sureness(gain)}.",
    )
    parts = {key: ours[key]["versus"][CONVENTIONAL]["recall_at_10"] for key in _PARTS}
    sentences = [
        f"{_share_of(ours, key)}, recall is {ours[key]['recall_at_10']:.1%} against"
        f" {theirs[key]['recall_at_10']:.1%}, {_sureness(estimate)}."
        for key, estimate in parts.items()
        if ours[key]["events"]
    ]
    yield _where(ours, parts), " ".join([*_misses(ours, theirs), *sentences])


def _of_label(records: Mapping[str, Record], label: str) -> Iterator[tuple[str, str]]:
    ours, theirs = records[MEMORY_LAYER], records[CONVENTIONAL]
    # The conventional cache's excess of error is the memory layer's gain.
    gain = theirs["labels"][label]["versus"][MEMORY_LAYER]["served_ne_percent"]
    if gain["value"] is None:
        yield f"{label} cannot be judged.", "It is the same for every event of the second half."
        return
    if gain["interval"] is None:
        yield _TOO_SHORT, f"Too few events were scored for {label}."
        return
    low, high = (f"{bound:+z.2f}%" for bound in gain["interval"])
    rest = ours["labels"][label]["versus"][UPPER_BOUND]["served_ne_percent"]
    yield (
        _conclusion(gain, f"predicts {label}"),
        f"The conventional cache's prediction error is {_higher(gain)}. With 95% confidence the"
        f" true figure is between {low} and {high}, {_sureness(gain)}. The memory layer's error is"
        f" {_higher(rest)} than with no cache at all.",
    )
    parts = {key: theirs[key]["versus"][MEMORY_LAYER]["served_ne_percent"][label] for key in _PARTS}
    sentences = [
        f"{_share_of(ours, key)}, the conventional cache's error is {_higher(estimate)},"
        f" {_sureness(estimate)}."
        for key, estimate in parts.items()
        if estimate["value"] is not None
    ]
    yield _where(ours, parts), " ".join([*_misses(ours, theirs), *sentences])


def _of_compute(records: Mapping[str, Record]) -> Iterator[tuple[str, str]]:
    seconds = [records[name]["seconds"] for name in (MEMORY_LAYER, CONVENTIONAL)]
    if not all(each and each["train"] for each in seconds):
        return  # No step was timed.
    ours, theirs = (sum(each.values()) for each in seconds)
    ratio = ours / theirs
    amount = (
        f"{ratio:.1f} times the"
        if ratio >= 2
        else f"{ratio - 1:.0%} more"
        if ratio > 1.1
        else "about the same"
        if ratio >= 0.9
        else f"{min(1 - ratio, 0.99):.0%} less"
    )
    yield (
        f"The memory layer takes {amount} compute to train and publish.",
        f"That is a rough estimate: {ours:,.1f} CPU seconds on this machine, against"
        f" {theirs:,.1f} for the conventional system, whose rebuilds cost more as the catalogue and"
        " the model grow.",
    )


def _sign(estimate: Record) -> int:
    """1 or -1 if the whole interval is on that side of zero, and otherwise 0."""
    low, high = estimate["interval"] or (0, 0)
    return (low > 0) - (high < 0)


def _conclusion(gain: Record, does: str) -> str:
    how = {1: "better than", -1: "worse than", 0: "about as well as"}[_sign(gain)]
    return f"The memory layer {does} {how} a conventional cache."


def _sureness(estimate: Record) -> str:
    if estimate["interval"] is None:
        return "on too few events to judge"
    return (
        "too large a difference to be chance"
        if _sign(estimate)
        else "a difference that could be chance"
    )


def _where(ours: Record, parts: Mapping[str, Record]) -> str:
    if not ours["new_items"]["events"]:
        return f"This log has no events on {_NEW}, where the memory layer is meant to gain."
    if parts["new_items"]["interval"] is None:
        return f"This log has too few events on {_NEW} to show a gain there."
    new, older = (_sign(estimate) for estimate in parts.values())
    outcome = {1: "It gains", -1: "It loses", 0: "It makes no clear difference"}
    if new == older:
        return f"{outcome[new]} on new and older items alike."
    return f"{outcome[new]} on new items. {outcome[older]} on older ones."


def _share_of(ours: Record, key: str) -> str:
    count, total = ours[key]["events"], ours["evaluated_events"]
    if key == "older_items":
        return f"On the {'' if count == total else 'other '}{count:,} events"
    age = "" if ours["item_age_since"] == "arrival" else ", counted from their first event"
    return f"On {_NEW}{age} ({count:,} events, or {count / total:.1%})"


def _misses(ours: Record, theirs: Record) -> Iterator[str]:
    if ours["new_items"]["events"]:
        held, held_late = (record["new_items"]["hit_rate"] for record in (ours, theirs))
        yield (
            f"When an event fell on a new item, the memory layer already had that item {held:.1%}"
            f" of the time, and the conventional cache {held_late:.1%}."
        )


def _higher(estimate: Record) -> str:
    return f"{abs(estimate['value']):.2f}% {'lower' if estimate['value'] < 0 else 'higher'}"
