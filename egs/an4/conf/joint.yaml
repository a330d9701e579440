# The LM is uniform, so there is much to learn. Its scores learn against the weak acoustic scale
# of the lattices, since at the usual one the network leaves them no errors.
frozen_iters: 4
frozen_acwt: 0.02
lm_step_size: 0.05
num_iters: 1
