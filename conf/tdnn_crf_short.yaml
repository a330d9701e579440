# The second of the two networks. Read after conf/tdnn_crf.yaml.
seed: 778
