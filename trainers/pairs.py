"""Scores a file of user-item pairs with a published ranker, as CSV."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from jmemlayer import serving
from jmemlayer.serving.encoding import cells
from jmemlayer.trainers import request_files
from jmemlayer.trainers.data.batching import ahead
from jmemlayer.trainers.data.sources import Layout
from jmemlayer.trainers.errors import located


def score_pairs(
    run: Path,
    pairs: Path,
    out: TextIO,
    *,
    header: Sequence[str] = (),
    time_format: str | None = None,
) -> None:
    """Writes a row for each pair, in order: user, item, found, and a score for each label.

    Args:
        run: A run's folder or an artifact.
        pairs: A file with the user and item columns, and any other columns of a request.
        out: Where the CSV goes.
        header: The names of the file's columns, if it is a CSV file with no header.
        time_format: How its times are written, as in `strptime`, if that cannot be told.
    """
    predictor = serving.Predictor.load(run)
    encoding = request_files.encoding_of(predictor, run)
    ids, layout = [encoding.user, encoding.item], Layout(header, "--header", time_format)

    def encoded() -> Iterator[tuple[list[cells.Values], dict[str, Any]]]:
        requests = request_files.read_requests(pairs, encoding, encoding.columns, layout)
        for records, columns in requests:
            with located(records.file, first_row=records.first_row):
                inputs = encoding.encode(columns)
            yield [columns[name] for name in ids], inputs

    def blocks() -> Iterator[list[cells.Values]]:
        for written_ids, inputs in ahead(encoded()):
            outputs = predictor.predict(inputs)
            scores = outputs["scores"].astype(np.float32).T
            yield [*written_ids, outputs["found"].astype(np.int8), *scores]

    request_files.write_csv(out, [*ids, "found", *encoding.labels], blocks())
