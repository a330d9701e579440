# Read after conf/dnn.yaml.
cmvn_opts: --norm-vars=false
delta_opts: --delta-order=2
cnn_filters: 96
hid_layers: 3
hid_dim: 512
activation: relu
# A random affine map would destroy the frequency order of the bins.
warp: 0
