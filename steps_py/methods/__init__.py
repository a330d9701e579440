"""Pre-training, pruning, attribute detection, bottleneck features and averaging."""
