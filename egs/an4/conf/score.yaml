# Its language model is uniform, and the best LM weights are high.
max_lmwt: 35
