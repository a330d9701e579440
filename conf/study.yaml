# The small network of the studies. Read after conf/dnn.yaml.
hid_layers: 4
hid_dim: 256
activation: relu
optimiser: muon
step_size: 0.004
minibatch_size: 2048
max_iters: 2
dropout: 0
# The random affine map is appropriate only for fMLLR features.
warp: 0
# Masking would zero the whole of a one-frame window.
time_mask: 0
