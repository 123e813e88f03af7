"""Multi-object tracking from detections, by motion and optionally by appearance."""
