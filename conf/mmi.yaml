optimiser: adamw
schedule: linear
num_iters: 2
update_frames: 2000
boost: 0.1
ce_weight: 0.1
# Augmentation keeps the training error above zero; otherwise the MMI gradient vanishes.
dropout: 0.1
warp: 0.2
time_mask: 0.1
feature_mask: 0.1
stretch: 0.15
