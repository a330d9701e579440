# Read after conf/tri2.yaml. The network's input is already spliced.
splice: 1
