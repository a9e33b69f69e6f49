"""The source files, and the names under which they are imported."""

from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
FOLDERS = ("pallas_kernels", "jmemlayer", "serving", "trainers", "cli")


def source_files(pattern="*.py"):
    return [file for folder in FOLDERS for file in sorted((ROOT / folder).rglob(pattern))]


def module_name(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "jmemlayer" else ("jmemlayer", *parts))
