"""What `jmemlayer demo` shows."""
