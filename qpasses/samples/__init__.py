"""Reading, completing and generating inputs, for validation, calibration and timing."""
