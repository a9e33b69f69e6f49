"""The `jmemlayer` command: argument parsing and printing."""
