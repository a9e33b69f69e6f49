"""Recommends items to a file of users with a published ranker, as CSV."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import jax
import numpy as np
import pyarrow as pa

from jmemlayer import serving
from jmemlayer.serving.artifacts import recommending
from jmemlayer.serving.id_rules import UNKNOWN_USER, required_ids, user_ids
from jmemlayer.trainers import request_files
from jmemlayer.trainers.data.sources import Layout
from jmemlayer.trainers.errors import InputError, located

_USERS_PER_BLOCK = 256


def recommend_to_users(
    run: Path,
    users: Path,
    out: TextIO,
    top: int = 10,
    by: str | None = None,
    exclude: Path | None = None,
    *,
    header: Sequence[str] = (),
    time_format: str | None = None,
) -> None:
    """Writes `top` rows for each of `users`, in order: user, rank, item, and each label's score.

    Args:
        run: A run's folder or an artifact.
        users: A file with the user column, and any context columns.
        out: Where the CSV goes.
        top: The number of items for each user.
        by: The label that ranks them. By default, the first.
        exclude: A file of user-item pairs that are not to be recommended.
        header: The names of the columns of `users`, if it is a CSV file with no header.
        time_format: How its times are written, as in `strptime`, if that cannot be told.
    """
    predictor = serving.Predictor.load(run)
    encoding = request_files.encoding_of(predictor, run)
    try:
        index = predictor.check_recommends()
        recommending.label_number(index, by)
        recommending.shortlist_size(top)
    except ValueError as error:
        raise InputError(str(error)) from None
    excluded = _items_by_user(exclude, encoding) if exclude else {}

    def best_for(request: dict[str, Any]) -> serving.Recommendations:
        seen = excluded.get(np.asarray(request[encoding.user]).item(), ())
        return predictor.recommend(request, top, exclude=np.fromiter(seen, np.int64), by=by)

    def blocks() -> Iterator[list[Any]]:
        layout = Layout(header, "--header", time_format)
        requests = request_files.read_requests(users, encoding, encoding.per_request, layout)
        for records, columns in requests:
            with located(records.file, first_row=records.first_row):
                inputs = encoding.encode_request(columns)
            names = columns[encoding.user]
            for start in range(0, len(names), _USERS_PER_BLOCK):
                rows = range(len(names))[start : start + _USERS_PER_BLOCK]
                best = [best_for(jax.tree.map(lambda x, i=i: x[i, None], inputs)) for i in rows]
                scores = [_scores(predictor, each) for each in best]
                yield [
                    names.take(np.repeat(rows, [len(each.ids) for each in best])),
                    [rank + 1 for each in best for rank in range(len(each.ids))],
                    pa.array([item for each in best for item in each.items], pa.string()),
                    *np.concatenate(scores).astype(np.float32).T,
                ]

    request_files.write_csv(out, [encoding.user, "rank", encoding.item, *index.labels], blocks())


def _scores(predictor: serving.Predictor, best: serving.Recommendations) -> np.ndarray:
    manifest = predictor.manifest
    outputs = best.outputs if manifest.returns_dict else {"scores": best.outputs}
    return recommending.label_scores(manifest, outputs)


def _items_by_user(pairs: Path, encoding: serving.Encoding) -> dict[int, set[int]]:
    items, ids = collections.defaultdict(set), [encoding.user, encoding.item]
    for records, columns in request_files.read_requests(pairs, encoding, ids, Layout()):
        keys = []
        for name, parse in zip(ids, (user_ids, required_ids), strict=True):
            with located(records.file, name, records.first_row):
                keys.append(parse(columns[name]).keys.tolist())
        for user, item in zip(*keys, strict=True):
            items[user].add(item)
    items.pop(UNKNOWN_USER, None)  # What one logged-out user has seen says nothing of the next.
    if (most := max(map(len, items.values()), default=0)) > recommending.MAX_EXCLUDED:
        raise InputError(
            f"{pairs}: one user has {most:,} items, and at most {recommending.MAX_EXCLUDED:,} can"
            " be excluded"
        )
    return items
