hid_dim: 768
minibatch_size: 512
