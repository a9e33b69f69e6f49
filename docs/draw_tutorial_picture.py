"""Saves the report's plot of hit rates for the tutorial. Its argument is a `compare.json`."""

import json
import sys
from pathlib import Path

from jmemlayer.trainers.replay import plots

if __name__ == "__main__":
    records = json.loads(Path(sys.argv[1]).read_text())
    picture = Path(__file__).parent / "images" / "hit-rate-by-age.svg"
    picture.write_bytes(plots.hit_rate_by_age(records))
