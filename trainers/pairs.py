"""Scores a file of user-item pairs with a published ranker, as CSV."""

from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from jmemlayer import serving
from jmemlayer.trainers import request_files
from jmemlayer.trainers.errors import located


def score_pairs(run: Path, pairs: Path, out: TextIO) -> None:
    """Writes a row for each of `pairs`, in order: user, item, found, and a score for each label."""
    predictor = serving.Predictor.load(run)
    encoding = request_files.encoding_of(predictor, run)
    ids = [encoding.user, encoding.item]

    def blocks() -> Iterator[list[list[str]]]:
        for records, columns in request_files.read_requests(pairs, encoding, encoding.columns):
            with located(records.file, first_row=records.first_row):
                outputs = predictor.predict(encoding.encode(columns))
            yield [
                *(request_files.as_inert_text(columns[name]) for name in ids),
                np.where(outputs["found"], "1", "0").tolist(),
                *request_files.score_columns(outputs["scores"]),
            ]

    request_files.write_csv(out, [*ids, "found", *encoding.labels], blocks())
