kind: deltas
