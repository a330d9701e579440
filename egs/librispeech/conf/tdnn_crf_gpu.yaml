# For a GPU: copy this to conf/tdnn_crf_long.yaml in the work directory. It is untested.
num_iters: 300
tdnn_channels: [48, 96]
tdnn_dim: 768
tdnn_bottleneck: 256
tdnn_dilations: [1, 1, 1, 1, 2, 2, 2, 3, 3, 1]
minibatch_size: 8192
time_mask: 0.15
feature_mask: 0.25
mixing: 0.2
