min_lmwt: 2
