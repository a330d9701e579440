# Read after conf/lm.yaml. Pieces are shorter than words.
order: 3
