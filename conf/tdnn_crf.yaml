# The features are 40 filterbanks, which are convolved, and then the GMM's fMLLR features.
cmvn_opts: --norm-vars=false
splice: 3
tdnn_bins: 40
tdnn_channels: [32, 48]
tdnn_dilations: [1, 1, 1, 2, 2, 2, 3, 1]
tdnn_dim: 384
tdnn_bottleneck: 128
ce_weight: 0.3
num_iters: 18
step_size: 0.003
weight_decay: 0.35
dropout: 0.2
stretch: 0.15
frequency_warp: 0.05
colouring: 0.2
warp: 0.2
time_mask: 0.08
feature_mask: 0.15
extra_dropout: 0.3
