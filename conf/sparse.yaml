# Read after conf/dnn.yaml.
sparsity: 0.667
max_iters: 4
optimiser: muon
step_size: 0.002
minibatch_size: 8192
# The whole network's posteriors regularise it instead.
dropout: 0
