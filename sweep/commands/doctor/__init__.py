"""`fsaug doctor`: one small job that checks what a run needs from a cluster."""
