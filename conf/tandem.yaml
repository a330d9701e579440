# Read after conf/dnn.yaml. The trained layers of exp/dnn get a bottleneck on top.
bn_dim: 40
hid_dim: 512
activation: relu
max_iters: 3
