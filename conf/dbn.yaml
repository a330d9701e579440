nn_depth: 4
hid_dim: 512
splice: 7
minibatch_size: 256
rbm_frames: 700000
# With nnet1's larger rates and deviations, fine-tuning ends far worse.
rbm_lrate: 0.1
rbm_lrate_low: 0.005
param_stddev: 0.03
param_stddev_first: 0.03
