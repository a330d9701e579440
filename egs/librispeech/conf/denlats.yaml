# The network overfits its training set; a lower acoustic scale yields more competing hypotheses.
acwt: 0.06
