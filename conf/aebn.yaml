minibatch_size: 512
