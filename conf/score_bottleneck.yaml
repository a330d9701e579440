# Read after conf/score.yaml. Acoustic scores with a larger range need higher LM weights.
min_lmwt: 15
max_lmwt: 55
