optimiser: muon
step_size: 0.004
minibatch_size: 8192
max_iters: 9
decay_iters: 8
