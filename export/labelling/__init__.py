"""`edgekit label`: clips for training, from a video and one box for each object."""
