num_iters: 8
minibatch_size: 4096
chunk_frames: 128
optimiser: muon
step_size: 0.002
