# Read after conf/tri3_bmmi.yaml.
acwt: 0.03
