# As in Hinton et al. (2012): cross-entropy, then the CRF over frozen layers, then everything together.
# To pre-train the output connections instead: dbn: exp/dbn, rectify_dbn: true, top_rbm_iters: 1
dbn: exp/dnn
frozen_iters: 1
num_iters: 16
minibatch_size: 1024
chunk_frames: 64
optimiser: adamw
step_size: 0.001
ce_weight: 0.3
dropout: 0.1
warp: 0.2
time_mask: 0.1
feature_mask: 0.1
stretch: 0.15
