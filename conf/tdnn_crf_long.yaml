# The first of the two networks. Read after conf/tdnn_crf.yaml.
num_iters: 40
