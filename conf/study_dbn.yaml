# Read after conf/dbn.yaml.
hid_dim: 256
splice: 5
