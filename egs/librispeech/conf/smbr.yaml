step_size: 0.0002
