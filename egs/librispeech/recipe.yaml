systems: [mono, tri1, tri2, tri3, dnn, dnn_mmi, tdnn_crf]
lm: data/local/lm.arpa
train_sets: train-clean-5
dev_sets: dev-clean
test_sets: test-clean
