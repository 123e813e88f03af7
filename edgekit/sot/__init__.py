"""Single-object tracking: the loop, loss and recovery, and the tracker families."""
