lm: data/local/lm.arpa
