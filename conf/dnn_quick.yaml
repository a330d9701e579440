# For `senone train`, with no DBN: nnet1's accuracy on five hours, in a few minutes on one core.
hid_layers: 4
hid_dim: 384
activation: relu
splice: 7
optimiser: muon
step_size: 0.004
minibatch_size: 4096
schedule: linear
max_iters: 4
warp: 0.15
stretch: 0.1
