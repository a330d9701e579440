# Read after conf/study.yaml and conf/cnn.yaml: about as many parameters as the DNN has.
cnn_filters: 48
hid_dim: 256
