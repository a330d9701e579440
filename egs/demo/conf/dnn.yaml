max_iters: 10
decay_iters: 7
