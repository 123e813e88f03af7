"""INT8: calibration data, ranges, Q/DQ placement and the accuracy check. Needs no torch."""
