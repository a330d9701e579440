# More passes allow a larger network, and need more augmentation.
num_iters: 80
tdnn_channels: [32, 64]
tdnn_dim: 512
tdnn_bottleneck: 192
minibatch_size: 4096
step_size: 0.004
weight_decay: 0.25
stretch: 0.18
frequency_warp: 0.06
warp: 0.25
time_mask: 0.12
feature_mask: 0.18
mixing: 0.1
