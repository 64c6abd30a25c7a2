"""From a model's own code to a plan of canonical ops: capture, the passes, verification."""
